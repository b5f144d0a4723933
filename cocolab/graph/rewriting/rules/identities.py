"""Arithmetic that changes nothing."""

import math

import torch

from cocolab.graph.rewriting.queries import both_ways, filling, is_filled_with
from cocolab.graph.rewriting.rules.registry import exact, fast_math
from cocolab.graph.value import Value


@exact("add sub", lambda x: x - 0.0)
def subtract_zero(value: Value) -> Value | None:
    """x - 0 → x, and x + -0.0 → x. These two leave the sign of a zero alone."""
    zero = 0.0 if value.op == "sub" else -0.0
    return next((x for x, c in both_ways(value) if is_filled_with(c, zero)), None)


@fast_math("add sub", lambda x: x + 0)
def add_zero(value: Value) -> Value | None:
    """x + 0 → x, and 0 - x → -x. The sum turned -0.0 into 0.0."""
    if value.op == "sub" and filling(value.operands[0]) == 0:
        return -value.operands[1]
    return next((x for x, c in both_ways(value) if filling(c) == 0), None)


@exact("mul div", lambda x: x * 1)
def multiply_by_one(value: Value) -> Value | None:
    """x * 1 → x, and x / 1 → x."""
    return next((x for x, c in both_ways(value) if is_filled_with(c, 1)), None)


@exact("mul sub", lambda x: x * 0, dtype=torch.int64)
def integer_zero(value: Value) -> Value | None:
    """x * 0 → 0, and x - x → 0. Never for floats, where infinity and NaN give NaN."""
    a, b = value.operands
    vanishes = a is b if value.op == "sub" else 0 in (filling(a), filling(b))
    if value.dtype.is_floating_point or not vanishes:
        return None
    return Value.of("expand", value.number(0), shape=value.shape)


@exact("maximum minimum logical_and logical_or where", lambda x: torch.maximum(x, x))
def same_twice(value: Value) -> Value | None:
    """max(x, x) → x, and so for min, and, or, and where."""
    *_, a, b = value.operands
    return a if a is b else None


@exact("where", lambda x, y: torch.where(torch.tensor(True), x, y))
def known_condition(value: Value) -> Value | None:
    """where(true, x, y) → x, and where(false, x, y) → y."""
    condition, x, y = value.operands
    return {True: x, False: y}.get(filling(condition))


@exact("where", lambda x, y: torch.where(~(x > 0), x, y))
def negated_condition(value: Value) -> Value | None:
    """where(not c, x, y) → where(c, y, x)."""
    condition, x, y = value.operands
    return value.on(*condition.operands, y, x) if condition.op == "logical_not" else None


@exact("neg logical_not", lambda x: torch.neg(-x))
def double_negation(value: Value) -> Value | None:
    """-(-x) → x, and not not x → x."""
    (inner,) = value.operands
    return inner.operands[0] if inner.op == value.op else None


@exact("add sub mul div abs", lambda x, y: x + -y)
def absorb_negation(value: Value) -> Value | None:
    """x + -y → x - y, x - -y → x + y, -x * -y → x * y, and |-x| → |x|."""
    if value.op == "abs":  # an unsigned number wraps around instead
        (x,) = value.operands
        return value.on(*x.operands) if x.op == "neg" and value.dtype.is_signed else None
    for x, y in both_ways(value):
        if y.op == "neg" and value.op in ("add", "sub"):
            return x - y.operands[0] if value.op == "add" else x + y.operands[0]
    negated = [operand.op == "neg" for operand in value.operands]
    others_are_constant = all(x.op == "neg" or x.is_constant for x in value.operands)
    if value.op in ("mul", "div") and any(negated) and others_are_constant:
        return value.on(*(-x if x.is_constant else x.operands[0] for x in value.operands))
    return None


@exact("abs floor ceil", lambda x: x.abs().abs())
def repeated_function(value: Value) -> Value | None:
    """||x|| → |x|, and a whole number need not be rounded again."""
    (inner,) = value.operands
    return inner if inner.op in (("abs",) if value.op == "abs" else ("floor", "ceil")) else None


@exact("clamp", lambda x: x.relu().relu())
def merge_clamps(value: Value) -> Value | None:
    """relu(relu(x)) → relu(x): two clamps whose ranges overlap are one, and none may be needed."""
    (inner,), outer = value.operands, value.attrs["clamp"]
    if outer == (-math.inf, math.inf):
        return inner
    first = inner.operands[0] if inner.op == "reshape" else inner
    if first.op != "clamp":
        return None
    ends = first.attrs["clamp"]
    low, high = max(ends[0], outer[0]), min(ends[1], outer[1])
    if low >= high or any(end == 0 and math.copysign(1, end) < 0 for end in (*ends, *outer)):
        return None
    if (low, high) == ends:
        return inner
    return value.on(inner.operands[0], clamp=(low, high)) if first is inner else None


@exact("cast", lambda x: x.double().float())
def needless_cast(value: Value) -> Value | None:
    """A cast to the same type goes, and so does a detour through a type that holds every value."""
    (inner,) = value.operands
    if inner.dtype == value.dtype:
        return inner
    if inner.op != "cast":
        return None
    (x,) = inner.operands
    # What a float too large for an integer becomes depends on the float's type.
    undefined = x.dtype.is_floating_point and not value.dtype.is_floating_point
    if undefined or not _holds(inner.dtype, x.dtype):
        return None
    return x if x.dtype == value.dtype else value.on(x)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    same_kind = wide.is_floating_point == narrow.is_floating_point
    return narrow == torch.bool or (same_kind and torch.promote_types(wide, narrow) == wide)


@fast_math("matmul linear", lambda x: x @ torch.eye(9, dtype=x.dtype), integers=True)
def identity_matrix(value: Value) -> Value | None:
    """x @ I → x. The product spread each infinity along its row, as NaN."""
    left, right, *bias = value.operands
    flips = value.attrs.get("flipped", (False, False))
    for x, flip, matrix in ((left, flips[0], right), (right, flips[1], left)):
        if _is_identity(matrix) and (value.op == "matmul" or x is left):
            x = x.flipped() if flip else x
            return x + bias[0] if bias else x
    return None


def _is_identity(value: Value) -> bool:
    if not value.is_constant or value.rank < 2 or value.shape[-1] != value.shape[-2]:
        return False
    diagonal = value.tensor.diagonal(0, -2, -1)
    return bool((diagonal == 1).all() and value.tensor.count_nonzero() == diagonal.numel())


@fast_math("log reciprocal", lambda x: x.exp().log())
def inverse_functions(value: Value) -> Value | None:
    """log(exp(x)) → x, and 1 / (1 / x) → x. Not exp(log(x)), which is NaN below zero."""
    (inner,) = value.operands
    inverse = "exp" if value.op == "log" else "reciprocal"
    return inner.operands[0] if inner.op == inverse else None
