"""Dear operations for which there is a cheap one."""

import torch

from cocolab.graph.rewriting.queries import both_ways, constant_like, filling, is_filled_with
from cocolab.graph.rewriting.rules.registry import exact, fast_math
from cocolab.graph.value import Value

HIGHEST_POWER = 8


@exact("pow", lambda x: x**2)
def simple_power(value: Value) -> Value | None:
    """x ** 2 → x * x, x ** 1 → x, x ** 0 → 1, and x ** -1 → 1 / x. Each rounds at most once."""
    (x,), exponent = value.operands, value.attrs["exponent"]
    if exponent == 0:
        return Value.of("expand", x.number(1), shape=x.shape)
    if exponent == -1:
        return Value.of("reciprocal", x)
    return _by_squaring(x, int(exponent)) if exponent in (1, 2) else None


@fast_math("pow", lambda x: x**5, integers=True)
def power_to_products(value: Value) -> Value | None:
    """x ** 5 → (x²)² * x, for whole exponents up to 8. Each product rounds."""
    (x,), exponent = value.operands, value.attrs["exponent"]
    if abs(exponent) not in range(2, HIGHEST_POWER + 1):
        return None
    power = _by_squaring(x, int(abs(exponent)))
    return power if exponent > 0 else Value.of("reciprocal", power)


def _by_squaring(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@fast_math("aten.pow.Tensor_Tensor", lambda x: x ** torch.tensor(3.0))
def constant_exponent(value: Value) -> Value | None:
    """An exponent that is a constant tensor is a number, for which torch has other routines."""
    x, exponent = value.argument("self"), filling(value.argument("exponent"))
    return None if exponent is None else Value.of("pow", x, exponent=exponent)


@fast_math("pow", lambda x: x**0.5)
def power_to_root(value: Value) -> Value | None:
    """x ** 0.5 → sqrt(x). IEEE 754 has them differ at -0.0 and at minus infinity."""
    return Value.of("sqrt", *value.operands) if value.attrs["exponent"] == 0.5 else None


@exact("div", lambda x: x / 8)
def divide_by_power_of_two(value: Value) -> Value | None:
    """x / 8 → x * 0.125, since that reciprocal is exact."""
    divisor = value.operands[1]
    if not divisor.is_constant or (divisor.tensor.double().frexp().mantissa.abs() != 0.5).any():
        return None
    return divide_by_constant(value)


@fast_math("div", lambda x: x / 5)
def divide_by_constant(value: Value) -> Value | None:
    """x / 5 → x * 0.2. The reciprocal is rounded, and then the product."""
    x, divisor = value.operands
    if not divisor.is_constant or not divisor.tensor.isfinite().all():
        return None
    reciprocal = constant_like(divisor, divisor.tensor.double().reciprocal())
    return reciprocal and x * reciprocal


@exact("mul div", lambda x: x * -1)
def multiply_by_minus_one(value: Value) -> Value | None:
    """x * -1 → -x."""
    return next((-x for x, c in both_ways(value) if is_filled_with(c, -1)), None)


@fast_math("mul div", lambda x, y: x * y.reciprocal())
def absorb_reciprocal(value: Value) -> Value | None:
    """x * (1 / y) → x / y, and x / (1 / y) → x * y. Not if one reciprocal serves many products."""
    for x, y in both_ways(value):
        if y.op == "reciprocal" and not y.is_shared and x is not y:
            if value.op == "div":
                return x * y.operands[0]
            if y.shape == value.shape:
                return x / y.operands[0]
    return None


@fast_math("mul", lambda x, y: x.exp() * y.exp())
def product_of_exponentials(value: Value) -> Value | None:
    """exp(x) * exp(y) → exp(x + y)."""
    if not all(
        e.op == "exp" and not e.is_shared and e.shape == value.shape for e in value.operands
    ):
        return None
    return Value.of("exp", value.operands[0].operands[0] + value.operands[1].operands[0])


@fast_math("sqrt", lambda x: torch.sqrt(x * x))
def root_of_square(value: Value) -> Value | None:
    """sqrt(x * x) → |x|. The square overflowed or vanished for extreme x."""
    (square,) = value.operands
    if square.op != "mul" or square.operands[0] is not square.operands[1]:
        return None
    return Value.of("abs", square.operands[0])
