"""Operators that make tensors: filled, counted or drawn at random.

Random numbers come from torch's generator, so `torch.manual_seed` repeats them. A node's `seed`
is not used: ONNX names no algorithm, so no two runtimes draw the same from it.
"""

import math

import torch
from torch import Tensor

from cocolab.graph.calls.references.dtypes import DTYPES
from cocolab.graph.calls.references.registry import along, ints, reference

_SEED = ("seed",)


@reference("ConstantOfShape")
def constant_of_shape(x: Tensor, value: Tensor | None = None) -> Tensor:
    filling = torch.zeros(()) if value is None else value.reshape(())
    return torch.empty(ints(x), dtype=filling.dtype).copy_(filling)


@reference("Range", ignores=("stash_type",))
def range_of(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, end, step = start.item(), limit.item(), delta.item()
    if start.is_floating_point():
        steps = torch.arange(max(math.ceil((limit - start).item() / step), 0), dtype=torch.float64)
    else:
        steps = torch.arange(len(range(int(first), int(end), int(step))))
    return (first + steps * step).to(start.dtype)


@reference("EyeLike")
def eye_like(x: Tensor, k: int, dtype: int = 0) -> Tensor:
    rows, columns = x.shape
    return (torch.arange(rows)[:, None] + k == torch.arange(columns)).to(DTYPES.get(dtype, x.dtype))


@reference("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int) -> Tensor:
    classes, places = int(depth), indices.long().unsqueeze(axis)
    places = torch.where(places < 0, places + classes, places)
    hot = places == along(torch.arange(classes), axis, places.dim())
    return torch.where(hot, values[1], values[0])


@reference("RandomNormal", ignores=_SEED)
def random_normal(shape: list[int], mean: float, scale: float, dtype: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPES[dtype]) * scale + mean


@reference("RandomNormalLike", ignores=_SEED)
def random_normal_like(x: Tensor, mean: float, scale: float, dtype: int = 0) -> Tensor:
    return torch.randn(x.shape, dtype=DTYPES.get(dtype, x.dtype)) * scale + mean


@reference("RandomUniform", ignores=_SEED)
def random_uniform(shape: list[int], low: float, high: float, dtype: int) -> Tensor:
    return torch.empty(shape, dtype=DTYPES[dtype]).uniform_(low, high)


@reference("RandomUniformLike", ignores=_SEED)
def random_uniform_like(x: Tensor, low: float, high: float, dtype: int = 0) -> Tensor:
    return torch.empty(x.shape, dtype=DTYPES.get(dtype, x.dtype)).uniform_(low, high)


@reference("Bernoulli", ignores=_SEED)
def bernoulli(x: Tensor, dtype: int = 0) -> Tensor:
    return torch.bernoulli(x).to(DTYPES.get(dtype, x.dtype))


@reference("Multinomial", ignores=_SEED)
def multinomial(x: Tensor, sample_size: int, dtype: int) -> Tensor:
    return torch.multinomial(x.softmax(-1), sample_size, replacement=True).to(DTYPES[dtype])


@reference("Dropout", ignores=_SEED)
def dropout(
    x: Tensor, opset: int, ratio: Tensor | float = 0.5, training_mode: Tensor | bool = False
) -> tuple[Tensor, Tensor]:
    if not training_mode:
        return x, torch.ones((), dtype=torch.bool if opset >= 10 else x.dtype).expand(x.shape)
    kept = torch.rand(x.shape) >= float(ratio)
    return x * kept / (1 - float(ratio)), kept
