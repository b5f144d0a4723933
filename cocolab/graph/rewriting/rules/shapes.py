"""Movement that leaves everything where it was, or that can be done in one go."""

from collections.abc import Callable

import torch
from torch.nn import functional

from cocolab.graph.operators.movement import needs_no_sizes
from cocolab.graph.rewriting.queries import copied, is_elementwise, is_single, is_steady, region
from cocolab.graph.rewriting.rules.registry import exact, fast_math
from cocolab.graph.value import Value


@exact("reshape expand pad concat", lambda x: functional.pad(x, (0, 0)))
def same_shape(value: Value) -> Value | None:
    """A reshape, broadcast or pad to the same shape changes nothing. Nor does dropout."""
    return value.operands[0] if len(value.operands) == 1 else None


@fast_math("adaptive_avg_pool2d", lambda x: functional.adaptive_avg_pool2d(x, 4), (1, 2, 4, 4))
def average_of_one(value: Value) -> Value | None:
    """A pool to the same size changes nothing, but that it turned -0.0 into 0.0."""
    return value.operands[0]


@exact("reshape", lambda x: x.flatten().reshape(3, 27))
def merge_reshapes(value: Value) -> Value | None:
    """Of two reshapes in a row, only the second counts."""
    (inner,) = value.operands
    if inner.op != "reshape":
        return None
    (x,) = inner.operands
    # With free sizes, two easy steps are better than one that needs shape arithmetic.
    steps = ((x, inner), (inner, value), (x, value))
    first, second, direct = (needs_no_sizes(a.shape, b.shape) for a, b in steps)
    if not direct and second and (first or inner.is_shared):
        return None
    return value.on(x, **{"contiguous": True} if inner.attrs.get("contiguous") else {})


@exact("reshape", lambda x, y: (x.flatten() * y.flatten()).reshape(x.shape))
def reshape_around_arithmetic(value: Value) -> Value | None:
    """Arithmetic between two reshapes is done before the first, so that they merge or cancel."""
    return _unwrapped(value, is_steady)


@fast_math("reshape", lambda x: x.flatten().sigmoid().reshape(x.shape))
def reshape_around_function(value: Value) -> Value | None:
    """The same, for functions whose last bit depends on where an element lies."""
    return _unwrapped(value, is_elementwise)


def _unwrapped(value: Value, admits: Callable[[Value], bool]) -> Value | None:
    (root,) = value.operands
    if root.is_shared or not admits(root):
        return None
    nodes, reads = region(root, lambda x: x.shape == root.shape and admits(x))
    wide = [x for x in reads if not is_single(x)]
    if any(x.op != "reshape" or x.shape != root.shape for x in wide):
        return None
    if len(shapes := {x.operands[0].shape for x in wide}) != 1:
        return None
    shape, frees_one = shapes.pop(), any(set(nodes).issuperset(x.users) for x in wide)
    if shape != value.shape and not (frees_one and needs_no_sizes(shape, value.shape)):
        return None
    sources = {x: x.operands[0] if x in wide else x.reshape() if x.rank else x for x in reads}
    return value.on(copied(nodes, sources))


@exact("pad", lambda x: functional.pad(functional.pad(x, (1, 0)), (0, 2, 1, 1)))
def merge_pads(value: Value) -> Value | None:
    """Two pads with one value are one."""
    (inner,) = value.operands
    if inner.op != "pad" or repr(float(inner.attrs["value"])) != repr(float(value.attrs["value"])):
        return None
    pairs = zip(inner.attrs["widths"], value.attrs["widths"], strict=True)
    return value.on(*inner.operands, widths=tuple((a + c, b + d) for (a, b), (c, d) in pairs))


@exact("concat", lambda x, y: torch.cat([torch.cat([x, y]), x]))
def merge_concats(value: Value) -> Value | None:
    """Joins along one axis are one join, and an empty part is none."""
    axis, parts = value.attrs["axis"], []
    for part in value.operands:
        if part.op == "concat" and part.attrs["axis"] == axis and _can_open(part, value):
            parts += part.operands
        elif part.shape[axis] != 0:
            parts.append(part)
    return value.on(*parts) if parts and parts != value.operands else None


def _can_open(part: Value, join: Value) -> bool:
    return part.users == {join: 1} and len(part.operands) <= 64
