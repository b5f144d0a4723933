"""Questions that rules ask about values."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cocolab.graph import operators
from cocolab.graph.dag import in_order
from cocolab.graph.node import TensorType, map_attrs
from cocolab.graph.operators.base import with_rank
from cocolab.graph.value import Value

_LARGEST_REGION = 48
# Rounding a term this many times the size of its sum moves that by about 3e-5 in float32.
_MOST_CANCELLATION = 256
_MASKED_FILL = "aten.masked_fill.Scalar"
_FILLED = {
    f"aten.{spelling.format(word)}.default": number
    for word, number in (("zeros", 0), ("ones", 1))
    for spelling in ("{}", "{}_like", "new_{}")
}


def both_ways(value: Value) -> Iterator[tuple[Value, Value]]:
    """Its two operands, and then the two swapped if the operator commutes."""
    a, b = value.operands
    yield a, b
    if operators.ELEMENTWISE[value.op].commutes:
        yield b, a


def filling(value: Value) -> Any:
    """The number that each element is, to the bit. None if there is no such constant."""
    if value.op == "expand":
        value = value.operands[0]
    if value.op in _FILLED and not value.dtype.is_complex:
        return torch.tensor(_FILLED[value.op], dtype=value.dtype).item()
    if not value.is_constant or not value.tensor.numel() or value.tensor.is_complex():
        return None
    tensor = value.tensor
    if tensor.numel() == 1:
        return tensor.item()
    first, last = tensor[(0,) * tensor.ndim], tensor[(-1,) * tensor.ndim]
    return first.item() if first == last and same_bits(tensor, first.expand_as(tensor)) else None


def is_filled_with(value: Value, number: float) -> bool:
    """Whether each element is exactly this number: 1e-9 is not 0, and nor is -0.0."""
    found = filling(value)
    return found == number and (type(found) is not float or _sign(found) == _sign(number))


def _sign(number: float) -> float:
    return math.copysign(1, number)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return TensorType.of(a) == TensorType.of(b) and not differing(a, b).any()


def differing(a: Tensor, b: Tensor) -> Tensor:
    """Where the bits differ. All NaNs count as one."""
    if a.is_complex():
        return differing(a.real, b.real) | differing(a.imag, b.imag)
    if not a.is_floating_point():
        return a != b
    return ((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())


def is_elementwise(value: Value) -> bool:
    """Whether each element of the result depends only on that element of each operand.

    Calls count only where no type is promoted, as that depends on the operands' shapes.
    """
    if not value.is_call:
        return value.op in operators.ELEMENTWISE
    kinds = [value.type, *(operand.type for operand in value.operands)]
    return all(isinstance(kind, TensorType) for kind in kinds) and (
        value.op == _MASKED_FILL or _is_of_one_type(value)
    )


def _is_of_one_type(call: Value) -> bool:
    dtypes = {operand.dtype for operand in call.operands}
    return len(dtypes) == 1 and operators.is_elementwise(call.as_node())


def is_steady(value: Value) -> bool:
    """Whether it is element-wise, and gives an element the same bits wherever that lies."""
    if not is_elementwise(value):
        return False
    if not rounds(value) or value.op == _MASKED_FILL:
        return True
    return not value.is_call and operators.ELEMENTWISE[value.op].steady


def rounds(value: Value) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def region(root: Value, admits: Callable[[Value], bool]) -> tuple[list[Value], list[Value]]:
    """The nodes that serve only `root`, operands first, and what they read from outside."""
    inside, candidates = {root}, list(root.operands)
    for value in candidates:
        alone = len(value.users) <= len(inside) and inside.issuperset(value.users)
        if value not in inside and alone and len(inside) < _LARGEST_REGION and admits(value):
            inside.add(value)
            candidates += value.operands
    nodes = list(in_order([root], inside.__contains__))
    reads = dict.fromkeys(operand for node in nodes for operand in node.operands)
    return nodes, [value for value in reads if value not in inside]


def copied(nodes: list[Value], reads: dict[Value, Value]) -> Value:
    """The last of these nodes, built again on other values from outside."""
    for node in nodes:
        reads[node] = node.on(*(reads[operand] for operand in node.operands))
    return reads[nodes[-1]]


def is_single(value: Value) -> bool:
    return set(value.shape) <= {1}


def widened(value: Value, rank: int) -> Value:
    """Reshape a value with axes of one in front, as broadcasting does."""
    return value if value.rank == rank else value.reshape(*with_rank(value.shape, rank))


def constant_like(source: Value, tensor: Tensor) -> Value | None:
    """A constant of the source's type and name, if rounding to that type loses only digits."""
    rounded = tensor.to(source.dtype)
    if rounded.is_floating_point():
        vanishes = (rounded.abs() < torch.finfo(rounded.dtype).tiny) & (tensor != 0)
        if not rounded.isfinite().all() or vanishes.any():
            return None
    return Value.constant(rounded, source.name)


def dwarfs(offset: Tensor, size: Tensor) -> bool:
    """Whether the offset is so large that a sum which cancels it keeps too few digits."""
    return bool(((offset.abs() > _MOST_CANCELLATION * size.abs()) & (size != 0)).any())


def frozen(attrs: Any) -> str:
    """Make a key from attributes.

    Equal only for attributes with the same bits. A nested graph equals only itself.
    """

    def exact(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.tolist()
        return id(leaf) if hasattr(leaf, "nodes") else leaf

    return repr(map_attrs(sorted(attrs.items()), exact)) if attrs else ""
