"""Operators that move elements about and compute nothing."""

# ruff: noqa: RUF012

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph import sizes
from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import (
    DTYPE,
    INT,
    SIZE,
    Batched,
    Operator,
    broadcast_shapes,
    may_match,
    may_reach,
    one_of,
    require,
    tuple_of,
)
from cocolab.graph.sizes import Dim

Span = tuple[Any, Any, Any]  # start, stop and a positive step, as in a Python slice
WHOLE: Span = (0, None, 1)
_SPAN = tuple_of(one_of(int, sizes.Size, type(None)), 3)


class Reshape(Operator):
    """Gives a tensor another shape, or the same one, as dropout does in inference.

    With `contiguous`, the result lies in memory in the order of its axes.
    """

    attrs = {"shape": tuple_of(SIZE), "contiguous": one_of(bool, type(None))}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (source,), shape = shapes, tuple(node.attrs["shape"])
        fits = may_reach(0, *shape) and sizes.may_equal(sizes.product(shape), sizes.product(source))
        require(fits, f"{list(source)} cannot become {list(shape)}")
        return shape

    def run(self, node: Node, *values: Tensor) -> Tensor:
        result = values[0].reshape(node.attrs["shape"])
        return result.contiguous() if node.attrs.get("contiguous") else result

    def by_sample(self, node: Node, given: Batched) -> bool:
        return True  # the samples stay in order, and the caller checks the first axis


def reshape_code(source: Shape, shape: Shape) -> list[int] | None:
    """Write a shape in numbers alone, as ONNX does: 0 copies a size, and -1 takes the rest."""
    code = [
        side if isinstance(side, int) else 0 if source[axis : axis + 1] == (side,) else -1
        for axis, side in enumerate(shape)
    ]
    # Nothing can be inferred beside a size of zero, and any but the batch may well be that.
    is_ambiguous = code.count(-1) > 1 or (-1 in code and 0 in code[1:]) or 0 in shape
    return None if is_ambiguous else code


def added_ones(source: Shape, shape: Shape) -> list[int]:
    """List the new axes of one in `shape`, if they are all that sets it apart from `source`."""
    axes, rest = [], list(source)
    for axis, side in enumerate(shape):
        if rest and rest[0] == side:
            del rest[0]
        else:
            axes.append(axis)
    return axes if not rest and all(shape[axis] == 1 for axis in axes) else []


def needs_no_sizes(source: Shape, shape: Shape) -> bool:
    """Whether ONNX can say this reshape in one node, whatever the free sizes turn out to be."""
    only_ones = source == shape or added_ones(source, shape) or added_ones(shape, source)
    return bool(only_ones) or reshape_code(source, shape) is not None


class Transpose(Operator):
    """Permutes the axes: axis n of the result is axis `order[n]` of the input."""

    attrs = {"order": tuple_of(INT)}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (source,), order = shapes, node.attrs["order"]
        require(sorted(order) == list(range(len(source))), f"{order} is no order of its axes")
        return tuple(source[axis] for axis in order)

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].permute(node.attrs["order"])

    def by_sample(self, node: Node, given: Batched) -> bool:
        return node.attrs["order"][0] == 0


class Slice(Operator):
    """Takes a part. For each axis, `index` has a `Span`, or a position, which drops the axis."""

    attrs = {"index": tuple_of(lambda entry: SIZE(entry) or _SPAN(entry))}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (source,), index = shapes, node.attrs["index"]
        require(len(index) == len(source), f"it is for {len(index)} dimensions")
        shape = []
        for entry, side in zip(index, source, strict=True):
            if isinstance(entry, tuple):
                shape.append(length_of(entry, side))
            else:
                require(may_reach(1, side - entry, side + entry + 1), f"it has no item {entry}")
        return tuple(shape)

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0][as_python_index(node.attrs["index"])]

    def by_sample(self, node: Node, given: Batched) -> bool:
        return node.attrs["index"][0] == WHOLE


def as_python_index(index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in index)


def length_of(span: Span, side: Dim) -> Dim:
    start, stop, step = span
    require(step > 0, "its step must be positive")
    if span == WHOLE:
        return side
    first = start if start >= 0 else sizes.larger(side + start, 0)
    end = side if stop is None else sizes.smaller(stop, side) if stop >= 0 else side + stop
    return (sizes.larger(end - first, 0) + step - 1) // step


class Concat(Operator):
    optional_inputs = 2**31
    attrs = {"axis": INT}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        axis = node.attrs["axis"]
        require(all(0 <= axis < len(shape) for shape in shapes), f"it has no axis {axis}")
        others = [shape[:axis] + shape[axis + 1 :] for shape in shapes]
        require(all(may_match(rest, others[0]) for rest in others), "its other axes differ")
        # Where the parts state one size in different ways, a number is the most telling.
        sides = [min(axis, key=_vagueness) for axis in zip(*others, strict=True)]
        return (*sides[:axis], sum(shape[axis] for shape in shapes), *sides[axis:])

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return torch.cat(values, node.attrs["axis"])

    def by_sample(self, node: Node, given: Batched) -> bool:
        return node.attrs["axis"] != 0 and all(given.varies)


def _vagueness(side: Dim) -> int:
    return 0 if isinstance(side, int) else 1 + side.depends_on_data


class Expand(Operator):
    """Broadcasts its input against `shape`."""

    attrs = {"shape": tuple_of(SIZE)}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        require(may_reach(0, *node.attrs["shape"]), "a size is negative")
        return broadcast_shapes(*shapes, tuple(node.attrs["shape"]))

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].expand(torch.broadcast_shapes(values[0].shape, node.attrs["shape"]))

    def by_sample(self, node: Node, given: Batched) -> bool:
        return given.all_line_up


class Pad(Operator):
    """Adds cells of `value`. For each axis, `widths` says how many come before and after."""

    attrs = {"widths": tuple_of(tuple_of(SIZE, 2)), "value": one_of(int, float, bool)}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (source,), widths = shapes, node.attrs["widths"]
        require(len(widths) == len(source), f"it is for {len(widths)} dimensions")
        whole = all(may_reach(0, *pair) for pair in widths)
        require(whole and all(n >= 0 for pair in widths for n in pair), "a width is negative")
        return tuple(side + sum(pair) for side, pair in zip(source, widths, strict=True))

    def run(self, node: Node, *values: Tensor) -> Tensor:
        last_first = [width for pair in reversed(node.attrs["widths"]) for width in pair]
        return functional.pad(values[0], last_first, value=node.attrs["value"])

    def by_sample(self, node: Node, given: Batched) -> bool:
        return node.attrs["widths"][0] == (0, 0)


class Sizes(Operator):
    """Makes a small tensor of formulas in the inputs' sizes: what is left of shape arithmetic."""

    arity = 0
    attrs = {"values": tuple_of(SIZE), "shape": tuple_of(INT), "dtype": DTYPE}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return node.attrs["shape"]

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        return node.attrs["dtype"]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        attrs = node.attrs
        return torch.tensor(attrs["values"], dtype=attrs["dtype"]).reshape(attrs["shape"])


MOVEMENT: dict[str, Operator] = {
    "reshape": Reshape(),
    "transpose": Transpose(),
    "slice": Slice(),
    "concat": Concat(),
    "expand": Expand(),
    "pad": Pad(),
    "sizes": Sizes(),
}
