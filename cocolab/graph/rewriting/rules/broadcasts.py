"""Broadcasts, made as late as can be, or never."""

from collections.abc import Callable

from cocolab.graph.operators import broadcast_shapes
from cocolab.graph.rewriting.queries import is_elementwise, is_steady, widened
from cocolab.graph.rewriting.rules.registry import ANY, exact, fast_math
from cocolab.graph.value import Value


@exact("expand", lambda x: x.expand(2, 9, 9).expand(3, 2, 9, 9), same_layout=True)
def merge_broadcasts(value: Value) -> Value | None:
    """Of two broadcasts in a row, only the second counts."""
    (inner,) = value.operands
    return value.on(*inner.operands, shape=value.shape) if inner.op == "expand" else None


@exact(ANY, lambda x: x.expand(50, 9, 9) * 3)
def broadcast_after_arithmetic(value: Value) -> Value | None:
    """broadcast(x) * 3 → broadcast(x * 3), and broadcast(x) + y → x + y where y has the shape."""
    return _postponed(value, is_steady)


@fast_math(ANY, lambda x: x.expand(50, 9, 9).sigmoid())
def broadcast_after_function(value: Value) -> Value | None:
    """The same, for functions whose last bit depends on where an element lies."""
    return _postponed(value, is_elementwise)


def _postponed(value: Value, admits: Callable[[Value], bool]) -> Value | None:
    broadcasts = [operand for operand in value.operands if operand.op == "expand"]
    if not broadcasts or not admits(value):
        return None
    small = value.on(*(x.operands[0] if x.op == "expand" else x for x in value.operands))
    if small.shape == value.shape:
        return small
    if all(broadcast.is_shared for broadcast in broadcasts):
        return None
    return Value.of("expand", small, shape=value.shape)


@fast_math("matmul linear", lambda x, y: x.expand(50, 9, 9) @ y, integers=True)
def broadcast_after_product(value: Value) -> Value | None:
    """broadcast(x) @ y → broadcast(x @ y), where rows or whole matrices are repeated."""
    if any(operand.rank < 2 for operand in value.operands[:2]):
        return None
    left, right = value.operands[:2]
    flipped = value.attrs.get("flipped", (False, False))[0]
    left, right = _one_of_each(left, 2 if flipped else 1), _one_of_each(right, 2)
    if [left, right] == value.operands[:2]:
        return None
    small = value.on(left, right, *value.operands[2:])
    if small.shape == value.shape:
        return small
    return Value.of("expand", small, shape=broadcast_shapes(small.shape, value.shape))


def _one_of_each(value: Value, axes: int) -> Value:
    """What it is a broadcast of, if that leaves so many of the last axes alone."""
    if value.op != "expand" or value.operands[0].shape[-axes:] != value.shape[-axes:]:
        return value
    return widened(value.operands[0], max(value.operands[0].rank, 2))
