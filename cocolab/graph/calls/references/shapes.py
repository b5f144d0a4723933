"""Operators that measure, reshape, join and cut tensors."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.registry import Ints, ints, reference


@reference("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@reference("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@reference("Reshape")
def reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sides = enumerate(ints(shape))
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in sides])


@reference("Flatten")
def flatten(x: Tensor, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@reference("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    chosen = ints(axes)
    if any(x.shape[axis] != 1 for axis in chosen):  # torch would keep it in silence
        raise ValueError(f"the axes {chosen} are not all of size 1")
    return x.squeeze(sorted({axis % x.dim() for axis in chosen})) if chosen else x.squeeze()


@reference("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added = ints(axes)
    rank = x.dim() + len(added)
    for axis in sorted(axis + rank if axis < 0 else axis for axis in added):
        x = x.unsqueeze(axis)
    return x


@reference("Transpose")
def transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@reference("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sides = ints(shape)
    sides = [1] * (x.dim() - len(sides)) + sides
    x = x[(None,) * (len(sides) - x.dim())]
    if min(sides, default=0) < 0:  # which torch would take to mean "as it is"
        raise ValueError(f"the shape {sides} is negative")
    return x.expand([-1 if side == 1 else side for side in sides])


@reference("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(ints(repeats))


@reference("Concat")
def concat(inputs: list[Tensor], axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@reference("Split", ignores=("num_outputs",))
def split_up(x: Tensor, axis: int, outputs: int, split: Ints | None = None) -> tuple[Tensor, ...]:
    if sizes := ints(split):
        return x.split(sizes, axis)
    each = -(-x.shape[axis] // outputs)
    return x.tensor_split([each * part for part in range(1, outputs)], axis)


@reference("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts = ints(starts)
    chosen, strides = ints(axes) or range(len(firsts)), ints(steps) or [1] * len(firsts)
    for axis, start, end, step in zip(chosen, firsts, ints(ends), strides, strict=True):
        side = x.shape[axis]
        # Going backwards from before the first element, ONNX starts at it; Python takes nothing.
        start, end, step = slice(max(start, -side), end, step).indices(side)
        if step > 0:
            x = x[(slice(None),) * (axis % x.dim()) + (slice(start, end, min(step, side + 1)),)]
        else:
            x = x.index_select(axis, torch.tensor(range(start, end, step), dtype=torch.int64))
    return x


@reference("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    mode: Literal["constant", "reflect", "edge", "wrap"],
    value: float = 0,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts, chosen = ints(pads), range(x.dim()) if axes is None else ints(axes)
    margins = [(0, 0)] * x.dim()
    for axis, *margin in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        margins[axis] = (margin[0], margin[1])
    cuts = [(min(before, 0), min(after, 0)) for before, after in margins]
    if mode == "constant":
        if constant_value is not None and constant_value.numel():
            value = constant_value.item()
        # Add first, as a cut may be longer than the input.
        return padded(padded(x, [(max(b, 0), max(a, 0)) for b, a in margins], value), cuts)
    x = padded(x, cuts)
    if _torch_pads(x, margins, mode):  # several times as quickly
        amounts = [amount for margin in margins[:1:-1] for amount in margin]
        return F.pad(x, amounts, "reflect" if mode == "reflect" else "replicate")
    for axis, (before, after) in enumerate(margins):
        if before > 0 or after > 0:
            places = torch.arange(-max(before, 0), x.shape[axis] + max(after, 0))
            x = x.index_select(axis, _folded_back(places, x.shape[axis], mode))
    return x


def _torch_pads(x: Tensor, margins: list[tuple[int, int]], mode: str) -> bool:
    """It takes only the sides of a batch of floats, and reflects only once."""
    plain = 3 <= x.dim() <= 5 and x.is_floating_point() and x.numel() > 0 and mode != "wrap"
    fits = all(0 <= min(m) <= max(m) < side for m, side in zip(margins, x.shape, strict=True))
    return plain and fits and margins[:2] == [(0, 0)] * 2


def padded(x: Tensor, margins: list[tuple[int, int]], value: float = 0) -> Tensor:
    """With (before, after) added to each of the last dimensions, or cut off where negative."""
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _folded_back(places: Tensor, side: int, mode: str) -> Tensor:
    if mode == "wrap":
        return places % side
    if mode == "edge" or side == 1:
        return places.clamp(0, side - 1)
    return side - 1 - (places % (2 * side - 2) - (side - 1)).abs()


@reference("CenterCropPad")
def center_crop_pad(input_data: Tensor, shape: Tensor, axes: list[int] | None = None) -> Tensor:
    margins = [(0, 0)] * input_data.dim()
    for axis, side in zip(axes or range(len(margins)), ints(shape), strict=True):
        growth = side - input_data.shape[axis]
        before = math.trunc(growth / 2)
        margins[axis] = (before, growth - before)
    return padded(input_data, margins)


@reference("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@reference("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
