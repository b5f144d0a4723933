"""The distributive and associative laws, wherever they save an operation."""

import itertools

import torch

from cocolab.graph.folding import is_worth_keeping
from cocolab.graph.node import TensorType
from cocolab.graph.operators import broadcast_shapes
from cocolab.graph.rewriting.queries import both_ways, constant_like, dwarfs
from cocolab.graph.rewriting.rules.registry import fast_math
from cocolab.graph.value import Value


@fast_math("add sub", lambda a, b, c: a @ b + a @ c, integers=True)
def factor_products(value: Value) -> Value | None:
    """AB + AC → A(B + C), and BA + CA → (B + C)A; so too for two layers on one input."""
    p, q = value.operands
    if factored := _factored(value, p, q):
        return factored
    for total, q in both_ways(value) if value.op == "add" else ():  # AB + D + AC
        for p, rest in both_ways(total) if total.op == "add" and not total.is_shared else ():
            if factored := _factored(value, p, q):
                return factored + rest
    return None


def _factored(join: Value, p: Value, q: Value) -> Value | None:
    if p.op != q.op or p.op not in ("matmul", "linear", "conv2d") or p.attrs != q.attrs:
        return None
    (a, b, *bias), (c, d, *other_bias) = p.operands, q.operands
    if p is q or p.is_shared or q.is_shared or (a.shape, b.shape) != (c.shape, d.shape):
        return None
    if bias and other_bias:
        bias = [join.on(*bias, *other_bias)]
    elif other_bias:
        bias = other_bias if join.op == "add" else [-other_bias[0]]
    if a is c:
        return p.on(a, join.on(b, d), *bias)
    return p.on(join.on(a, c), b, *bias) if b is d else None


@fast_math("add sub", lambda a, b, c: a * b + c * a, integers=True)
def factor_elementwise(value: Value) -> Value | None:
    """a * b + a * c → a * (b + c), and a / c + b / c → (a + b) / c."""
    p, q = value.operands
    if p.op != q.op or p.op not in ("mul", "div") or p is q or p.is_shared or q.is_shared:
        return None
    for (a, common), (b, other) in itertools.product(both_ways(p), both_ways(q)):
        if common is other:
            if a.is_constant and b.is_constant:
                total = _combined(value.op, a, b)
                return total and p.on(total, common)
            return p.on(value.on(a, b), common)
    return None


@fast_math("add sub", lambda x: x * 3 + x, integers=True)
def gather_terms(value: Value) -> Value | None:
    """3 * x + x → 4 * x."""
    for term, x in (value.operands, value.operands[::-1]):
        if term.op == "mul" and not term.is_shared and (c := _constant_beside(term, x)):
            pair = (c, c.number(1)) if term is value.operands[0] else (c.number(1), c)
            total = _combined(value.op, *pair)
            return total and x * total
    return None


def _constant_beside(product: Value, x: Value) -> Value | None:
    return next((c for other, c in both_ways(product) if other is x and c.is_constant), None)


@fast_math("add sub mul", lambda x: x * 3 * 5, integers=True)
def gather_constants(value: Value) -> Value | None:
    """(x * 3) * 5 → x * 15, and (x + 3) - 5 → x + -2."""
    family = ("mul",) if value.op == "mul" else ("add", "sub")
    outer = _with_constant(value)
    if outer is None or outer[0].op not in family or outer[0].is_shared:
        return None
    if (inner := _with_constant(outer[0])) is None:
        return None
    (first, b), (x, a) = outer, inner
    op = "mul" if value.op == "mul" else "add" if first.op == value.op else "sub"
    total = _combined(op, a, b)
    if total is None or (op != "mul" and _swallows_one(total, op, a, b)):
        return None
    return first.on(x, total)


def _swallows_one(total: Value, op: str, a: Value, b: Value) -> bool:
    """As 0.5 + 1e-8 does. In `x + 0.5 + 1e-8` that term is all that is left where x is -0.5."""
    first, second = a.tensor.double(), b.tensor.double()
    lost = (total.tensor.double() - getattr(torch, op)(first, second)).abs()
    return a.dtype.is_floating_point and bool(
        (lost > 1e-4 * first.abs().minimum(second.abs())).any()
    )


@fast_math("mul", lambda x: (x * 3 + 1) * 5, integers=True)
def gather_scales(value: Value) -> Value | None:
    """(x * 3 + 1) * 5 → x * 15 + 5."""
    chain, inner = [], value
    for ops in (("mul",), ("add", "sub"), ("mul",)):
        split = _with_constant(inner) if inner.op in ops else None
        if split is None or (inner is not value and inner.is_shared):
            return None
        chain.append((inner, split[1]))
        inner = split[0]
    (_, last), (total, shift), (_, first) = chain
    if value.dtype.is_floating_point and dwarfs(shift.tensor.abs().max(), first.tensor.abs().max()):
        return None
    scale, offset = _combined("mul", first, last), _combined("mul", shift, last)
    return scale and offset and total.on(inner * scale, offset)


def _with_constant(value: Value) -> tuple[Value, Value] | None:
    return next(((x, c) for x, c in both_ways(value) if c.is_constant), None)


def _combined(op: str, a: Value, b: Value) -> Value | None:
    """One constant for two, unless it would overflow, vanish, or take far more room."""
    size = TensorType(broadcast_shapes(a.shape, b.shape)).size
    if not is_worth_keeping(size, a.type.size + b.type.size):
        return None
    wide = torch.float64 if a.dtype.is_floating_point else a.dtype
    return constant_like(a, getattr(torch, op)(a.tensor.to(wide), b.tensor.to(wide)))
