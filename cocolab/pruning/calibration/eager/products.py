"""Reads a call into torch as the products by weights that it holds, each with its true input."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.pruning.calibration.moments import Window


@dataclass(eq=False)
class Product:
    """One application of a weight, or of a third of attention's packed one."""

    weight: Tensor
    bias: Tensor | None
    source: Tensor
    apply: Callable[[], Tensor]  # with the values that the weight and the bias have by then
    window: Window | None = None  # None is a matrix, over the last axis
    time_first: bool = False
    shortcut: Tensor | None = None  # what is added to the output next
    rectified: bool = False  # whether a ReLU comes next
    output: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.output = self.apply()

    def as_pictures(self, values: Tensor, real: Tensor | None) -> Tensor:
        """Reshapes values to pictures: for a matrix, a single pixel for each `real` token."""
        if self.window is not None:
            values = values.unsqueeze(-2) if self.weight.ndim == 3 else values
            return values.reshape(-1, *values.shape[-3:])
        rows = values.reshape(-1, values.shape[-1], 1, 1)
        if real is not None:
            real = real.T if self.time_first else real
            if values.shape[:-1] in (real.shape, (real.numel(),)):
                return rows[real.flatten()]
        return rows


class Observer(Protocol):
    """Is shown each product that a call holds, and may change its weights."""

    def inside(self, *thirds: Product) -> None:
        """Sees a product whose output the call uses up itself."""

    def last(self, product: Product) -> Tensor:
        """Sees the product whose output the call returns, and returns that output."""


def matrix_product(weight: Tensor, bias: Tensor | None, source: Tensor, **more: Any) -> Product:
    return Product(weight, bias, source, partial(functional.linear, source, weight, bias), **more)


def linear(
    observer: Observer, call: Any, input: Tensor, weight: Tensor, bias: Any = None
) -> Tensor:
    return observer.last(matrix_product(weight, bias, input))


def addmm(observer: Observer, call: Any, *args: Tensor, **options: Any) -> Tensor:
    """Reads GPT-2's linear layer."""
    if options:
        return call(*args, **options)
    bias, source, weight = args
    return observer.last(Product(weight, bias, source, partial(call, *args)))


def convolution(
    observer: Observer,
    call: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Reads a 1-D or 2-D convolution. The first slides over a picture of one row."""

    def pair(value: Any, for_one_row: int) -> tuple[int, int]:
        sides = [value] if isinstance(value, int) else value
        return (sides[0] if weight.ndim == 4 else for_one_row), sides[-1]

    size, gaps = pair(weight.shape[2:], 1), pair(dilation, 1)
    if isinstance(padding, str):
        top, left = (gaps[axis] * (size[axis] - 1) // 2 * (padding == "same") for axis in (0, 1))
    else:
        top, left = pair(padding, 0)
    window = Window(size, pair(stride, 1), (top, left, top, left), gaps, groups)
    apply = partial(call, input, weight, bias, stride, padding, dilation, groups)
    return observer.last(Product(weight, bias, input, apply, window))


def winograd(observer: Observer, call: Any, *args: Any) -> Tensor:
    source, weight, bias, padding = args
    window = Window((3, 3), padding=padding)
    return observer.last(Product(weight, bias, source, partial(call, *args), window))


def attention(observer: Observer, call: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """Reads multi-head attention as its input projections and its output projection."""
    given = signature(call).bind(*args, **kwargs).arguments
    sources = query, key, value = given["query"], given["key"], given["value"]
    packed, bias = given["in_proj_weight"], given["in_proj_bias"]
    biases = [None] * 3 if bias is None else bias.chunk(3)
    if given.get("use_separate_proj_weight"):
        for letter, own, source in zip("qkv", biases, sources, strict=True):
            observer.inside(
                matrix_product(given[f"{letter}_proj_weight"], own, source, time_first=True)
            )
    elif query is key is value:
        observer.inside(matrix_product(packed, bias, query, time_first=True))
    else:
        thirds = zip(sources, packed.chunk(3), biases, strict=True)
        applied = ((x, partial(functional.linear, x, weight, own)) for x, weight, own in thirds)
        observer.inside(*(Product(packed, bias, x, apply, time_first=True) for x, apply in applied))

    # With the identity for its output projection, the call gives that projection's input.
    identity = torch.eye(query.shape[-1], dtype=query.dtype)
    mixed, probabilities = call(**given | {"out_proj_weight": identity, "out_proj_bias": None})
    output = matrix_product(
        given["out_proj_weight"], given["out_proj_bias"], mixed, time_first=True
    )
    return observer.last(output), probabilities
