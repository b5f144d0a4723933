"""Transposes: pushed along until they cancel, or until a product or a convolution takes them in."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from cocolab.graph.operators.movement import needs_no_sizes
from cocolab.graph.rewriting.queries import (
    copied,
    is_elementwise,
    is_single,
    is_steady,
    region,
    widened,
)
from cocolab.graph.rewriting.rules.registry import ANY, exact, fast_math
from cocolab.graph.value import Value

_ROWS_FOR_COLUMNS, _TO_CHANNELS_FIRST = (0, 1, 3, 2), (0, 3, 1, 2)


@exact("transpose", lambda x: x.T.T, same_layout=True)
def merge_transposes(value: Value) -> Value | None:
    """Two transposes are one, or none if the second undoes the first."""
    x, order = value.operands[0], value.attrs["order"]
    if x.op == "transpose":
        x, order = x.operands[0], tuple(x.attrs["order"][axis] for axis in order)
    if order == tuple(range(x.rank)):
        return x
    return None if x is value.operands[0] else x.permute(*order)


@exact("transpose", lambda x: x.flatten()[None].T, same_layout=True)
def transpose_to_reshape(value: Value) -> Value | None:
    """A transpose that moves only axes of one is a reshape, and merges with the one beside it."""
    (x,) = value.operands
    moved = [axis for axis in value.attrs["order"] if x.shape[axis] != 1]
    beside = x.op == "reshape" or {user.op for user in value.users} == {"reshape"}
    if moved != sorted(moved) or not beside or not needs_no_sizes(x.shape, value.shape):
        return None
    return x.reshape(*value.shape)


@exact(ANY, lambda x, y: x.T + y.T)
def transpose_after_arithmetic(value: Value) -> Value | None:
    """xᵀ + yᵀ → (x + y)ᵀ, and f(xᵀ) → f(x)ᵀ: on towards whatever may cancel it."""
    return _pushed(value, _may_turn)


@fast_math(ANY, lambda x: functional.gelu(x.T))
def transpose_after_function(value: Value) -> Value | None:
    """The same, for functions whose last bit depends on how their operands lie in memory."""
    return _pushed(value, is_elementwise)


def _pushed(value: Value, admits: Callable[[Value], bool]) -> Value | None:
    transposes = [operand for operand in value.operands if operand.op == "transpose"]
    if all(each.is_shared for each in transposes) or not admits(value):
        return None
    order, wide = transposes[0].attrs["order"], [x for x in value.operands if not is_single(x)]
    alike = all(x.is_constant or x.attrs.get("order") == order for x in wide)
    if len(order) != value.rank or not alike:
        return None
    if not any(each.attrs["order"] == order and not each.is_shared for each in transposes):
        return None
    return value.on(*(_permuted(x, _inverse(order)) for x in value.operands)).permute(*order)


@exact("transpose", lambda x, y: (x.T * y).T, moves_back=True)
def transpose_before_arithmetic(value: Value) -> Value | None:
    """(xᵀ * y)ᵀ → x * yᵀ, wherever that leaves fewer transposes."""
    return _pulled(value, _may_turn, into_products=False)


@fast_math("transpose", lambda x, y: torch.maximum(x.T, y).T, moves_back=True)
def transpose_before_function(value: Value) -> Value | None:
    """The same for any element-wise function, and on into the product that it reads."""
    return _pulled(value, is_elementwise, into_products=True)


def _pulled(value: Value, admits: Callable[[Value], bool], *, into_products: bool) -> Value | None:
    (root,), order = value.operands, value.attrs["order"]
    if root.is_shared or not admits(root):
        return None
    nodes, reads = region(root, lambda x: x.shape == root.shape and admits(x))
    wide = [x for x in reads if not (x.is_constant or is_single(x))]
    own = [x for x in wide if set(nodes).issuperset(x.users)]
    undone = [x for x in wide if x.attrs.get("order") == _inverse(order)]
    turns = into_products and _swaps_last_two(value)
    products = {x: p for x in own if turns and x.rank == root.rank and (p := _turned(x))}
    added = sum(1 + (x.rank != root.rank) for x in wide if x not in undone and x not in products)
    if not (undone or products) or added > len(set(undone).intersection(own)):
        return None
    return copied(nodes, {x: products.get(x) or _permuted(x, order) for x in reads})


def _may_turn(value: Value) -> bool:
    """torch walks a lone operand in the order of memory, so no element changes its place.

    GELU is the exception: it has another routine for operands that are contiguous.
    """
    wide = [x for x in value.operands if not is_single(x)] if is_elementwise(value) else []
    return is_steady(value) or (len(wide) == 1 and "gelu" not in value.op.lower())


def _permuted(value: Value, order: Sequence[int]) -> Value:
    if value.op == "transpose" and value.attrs["order"] == _inverse(order):
        return value.operands[0]
    return value if is_single(value) else widened(value, len(order)).permute(*order)


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@exact("concat", lambda x, y: torch.cat([x.T, y.T]))
def transpose_after_concat(value: Value) -> Value | None:
    """Parts that are all transposed in one way are joined first."""
    order = value.operands[0].attrs.get("order")
    if any(x.op != "transpose" or x.attrs["order"] != order or x.is_shared for x in value.operands):
        return None
    assert order is not None
    joined = value.on(*(x.operands[0] for x in value.operands), axis=order[value.attrs["axis"]])
    return joined.permute(*order)


@exact("matmul", lambda x, y: x.T @ y, same_layout=True)
def transpose_into_product(value: Value) -> Value | None:
    """A product reads a matrix either way round, so xᵀ @ y needs no transpose."""
    flips = [_swaps_last_two(x) for x in value.operands]
    operands = (x.operands[0] if f else x for x, f in zip(value.operands, flips, strict=True))
    flipped = tuple(a != b for a, b in zip(flips, value.attrs["flipped"], strict=True))
    return value.on(*operands, flipped=flipped) if any(flips) else None


@fast_math("transpose", lambda x, y: (x @ y).T, integers=True)
def transpose_of_product(value: Value) -> Value | None:
    """(x @ y)ᵀ → yᵀ @ xᵀ, which the product reads as they lie."""
    (product,) = value.operands
    return _turned(product) if _swaps_last_two(value) and not product.is_shared else None


def _turned(product: Value) -> Value | None:
    if product.op != "matmul":
        return None
    flipped = tuple(not flip for flip in reversed(product.attrs["flipped"]))
    # ONNX's product of batches reads only one way round, so there it must not add transposes.
    if min(x.rank for x in product.operands) < 2 or (product.rank > 2 and all(flipped)):
        return None
    return product.on(*reversed(product.operands), flipped=flipped)


def _swaps_last_two(value: Value) -> bool:
    if value.op != "transpose":
        return False
    last = value.rank - 1
    return value.attrs["order"] == (*range(last - 1), last, last - 1)


@fast_math("conv2d", lambda x, w: functional.conv2d(x.mT, w.mT), (1, 2, 7, 8), (3, 2, 3, 2))
def transpose_after_convolution(value: Value) -> Value | None:
    """Convolving a mirrored picture is convolving with mirrored kernels, and mirroring after."""
    x, weight, *bias = value.operands
    free = weight.is_constant or weight.attrs.get("order") == _ROWS_FOR_COLUMNS
    if x.attrs.get("order") != _ROWS_FOR_COLUMNS or x.is_shared or not free:
        return None
    top, left, bottom, right = value.attrs["padding"]
    mirrored = {name: value.attrs[name][::-1] for name in ("stride", "dilation")}
    operands = x.operands[0], _permuted(weight, _ROWS_FOR_COLUMNS), *bias
    return value.on(*operands, padding=(left, top, right, bottom), **mirrored).flipped()


@fast_math(
    "conv2d",
    lambda x: functional.conv2d(x.permute(0, 3, 1, 2), torch.full((3, 2, 1, 1), 0.3)),
    (1, 5, 5, 2),
)
def pointwise_convolution_to_product(value: Value) -> Value | None:
    """On channels that come last, a 1x1 convolution is a linear layer."""
    x, weight, *bias = value.operands
    plain = {"stride": (1, 1), "padding": (0, 0, 0, 0), "groups": 1}.items() <= value.attrs.items()
    if x.attrs.get("order") != _TO_CHANNELS_FIRST or x.is_shared:
        return None
    if not plain or weight.shape[2:] != (1, 1):
        return None
    product = Value.of("linear", x.operands[0], weight.reshape(*weight.shape[:2]), *bias)
    return product.permute(*_TO_CHANNELS_FIRST)
