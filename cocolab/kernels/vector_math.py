"""All that a loop can compute, on whole vectors and without a branch.

`exp`, `log`, `tanh`, `sigmoid` and `erf` are within 4 units in the last place. Each brings its
argument into a small range, where a short polynomial will do.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from cocolab.kernels.integers import CONVERSIONS, ON_INTEGERS
from cocolab.kernels.vectors import Lanes, Operand

_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_SMALLEST_NORMAL = 2.0**-126
_BITS_OF_ROOT_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))
# A sum with this has no bits left for a fraction, so its last bits are the rounded number.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_HEAD = round(math.log(2) * 2**12) / 2**12
_LN2_TAIL = math.log(2) - _LN2_HEAD
# 1 / 2π in pieces. Each is so short that its product with a float32 is exact in float64.
_TURNS_IN_A_RADIAN = [
    bits * 2.0 ** (-28 * n)
    for n, bits in enumerate(
        (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107), 1
    )
]
_ERF_IS_ONE = 4.0  # from here on, in float32
_NEGLIGIBLE = -80.0  # below this eˣ is nearly denormal, and those are slow


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """By Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """A whole number n and a small f, such that eˣ = 2ⁿ (1 + f)."""
    shifted = x.multiply_add(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = n.multiply_add(-_LN2_TAIL, n.multiply_add(-_LN2_HEAD, x))
    series = polynomial(rest, [1 / math.factorial(k) for k in range(2, 8)])
    return shifted.bits().minus(x.like(_ROUNDER).bits()), series.multiply_add(rest * rest, rest)


def _two_to_the(n: Lanes) -> Lanes:
    return (n.plus(_EXPONENT_BIAS) << _FRACTION_BITS).from_bits()


def exp(x: Lanes) -> Lanes:
    n, f = _split_exp(x.clamp(-104.0, 89.0))  # beyond these it is 0 or infinite
    # In two halves, since near those ends 2ⁿ itself is no float.
    half = n >> 1
    return (f + 1.0) * _two_to_the(half) * _two_to_the(n.minus(half))


def decayed(x: Lanes) -> Lanes:
    """eˣ for x of at most 0."""
    return (x < _NEGLIGIBLE).choose(0.0, _power_of_two(x * (1 / math.log(2))))


def _power_of_two(x: Lanes) -> Lanes:
    """2ˣ, where that is a normal float."""
    shifted = x + (_ROUNDER + _EXPONENT_BIAS)
    rest = x - (shifted - (_ROUNDER + _EXPONENT_BIAS))
    return polynomial(rest, _power_series()) * (shifted.bits() << _FRACTION_BITS).from_bits()


@cache
def _power_series() -> list[float]:
    """2ˣ from -1/2 to 1/2, by least squares. It is exact at 0."""
    x = np.cos(np.linspace(0, math.pi, 100)) / 2
    return [1.0, *np.polynomial.polynomial.polyfit(x, (2**x - 1) / x, 4, w=x / 2**x).tolist()]


def _expm1(x: Lanes) -> Lanes:
    """eˣ - 1 for |x| below 80, without losing the digits of a small x."""
    n, f = _split_exp(x)
    power = _two_to_the(n)
    return f.multiply_add(power, power - 1.0)


def log(x: Lanes) -> Lanes:
    """With x = 2ⁿ m and m near 1, it is n ln 2 + 2 artanh((m - 1) / (m + 1))."""
    is_denormal = x < _SMALLEST_NORMAL
    bits = is_denormal.choose(x * 2.0**_FRACTION_BITS, x).bits()
    exponent = bits.minus(_BITS_OF_ROOT_HALF) >> _FRACTION_BITS
    m = bits.minus(exponent << _FRACTION_BITS).from_bits()
    n = exponent.to_float() - is_denormal.choose(float(_FRACTION_BITS), 0.0)
    s = (m - 1.0) / (m + 1.0)
    log_m = s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    ordinary = n.multiply_add(_LN2_HEAD, n.multiply_add(_LN2_TAIL, log_m))
    special = x.equals(0.0).choose(-math.inf, (x < 0.0).choose(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).choose(ordinary, special)


def tanh(x: Lanes) -> Lanes:
    grown = _expm1(2.0 * _at_most(abs(x), 10.0))
    return (grown / (grown + 2.0)).through("copysign", x)


def sigmoid(x: Lanes) -> Lanes:
    return _times_sigmoid(x.like(1.0), x)


def _times_sigmoid(factor: Lanes, x: Lanes) -> Lanes:
    """factor / (1 + e⁻ˣ). Beside 1 a tiny power counts for nothing, so one scale will do."""
    x = x.clamp(-89.5, -_NEGLIGIBLE)
    # e⁻ˣ is taken as 2ⁿ⁻¹ times twice the rest, as n may be 128 and 2ⁿ then no float.
    shifted = x.multiply_add(-1 / math.log(2), _ROUNDER + _EXPONENT_BIAS - 1)
    n = shifted - (_ROUNDER + _EXPONENT_BIAS - 1)
    rest = n.multiply_add(_LN2_TAIL, n.multiply_add(_LN2_HEAD, x))
    power = (shifted.bits() << _FRACTION_BITS).from_bits()
    return factor / polynomial(rest, _twice_decayed()).multiply_add(power, 1.0)


@cache
def _twice_decayed() -> list[float]:
    """2e⁻ˣ from -ln 2 / 2 to ln 2 / 2, by least squares. It is exact at 0."""
    x = np.cos(np.linspace(0, math.pi, 100)) * math.log(2) / 2
    rest = np.polynomial.polynomial.polyfit(x, np.expm1(-x) / x, 4, w=x * np.exp(x))
    return [2.0, *(2 * rest).tolist()]


def erf(x: Lanes) -> Lanes:
    """1 - erf(x) falls as exp(-x q(x)), where q is nearly a straight line."""
    size = _at_most(abs(x), _ERF_IS_ONE)
    return _expm1(-size * polynomial(size, _erf_exponent())).through("copysign", x)


@cache
def _erf_exponent() -> list[float]:
    """q, by least squares. Each point counts as much as an error there would change erf."""
    x = np.linspace(0, _ERF_IS_ONE, 1001)[1:]
    rest = np.array([math.erfc(point) for point in x])
    return np.polynomial.polynomial.polyfit(
        x, -np.log(rest) / x, 8, w=x * rest / (1 - rest)
    ).tolist()


def _at_most(x: Lanes, limit: float) -> Lanes:
    return (x > limit).choose(limit, x)


def _gelu(x: Lanes) -> Lanes:
    """x Φ(x). The tail of Φ is a power of two, whose exponent is nearly a parabola."""
    size = abs(x)
    tail = _power_of_two(polynomial(size, _tail_exponent()))
    tail = (size > _ERF_IS_ONE * math.sqrt(2)).choose(0.0, tail)
    return x * (x > 0.0).choose(1.0 - tail, tail)


@cache
def _tail_exponent() -> list[float]:
    """By least squares. Each point counts as much as an error there would change x Φ(x)."""
    x = np.linspace(0, _ERF_IS_ONE * math.sqrt(2), 1001)[1:]
    tail = np.array([math.erfc(point * math.sqrt(0.5)) / 2 for point in x])
    rest = np.polynomial.polynomial.polyfit(x, (np.log2(tail) + 1) / x, 6, w=x * tail * (1 + x))
    return [-1.0, *rest.tolist()]


def _gelu_by_tanh(x: Lanes) -> Lanes:
    inner = x * polynomial(x * x, [math.sqrt(2 / math.pi) * c for c in (1, 0.044715)])
    return 0.5 * x * (1.0 + tanh(inner))


def expm1(x: Lanes) -> Lanes:
    return (x > -_NEGLIGIBLE).choose(exp(x), _expm1(x.clamp(_NEGLIGIBLE, -_NEGLIGIBLE)))


def log1p(x: Lanes) -> Lanes:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1.0
    is_itself = total.equals(1.0) | total.equals(math.inf)
    return is_itself.choose(x, log(total) * (x / (total - 1.0)))


def _power(x: Lanes, exponent: Lanes) -> Lanes:
    """As C's `pow`. Its relative error is about 1e-7 times the result's logarithm."""
    size = (exponent.equals(0.0) | abs(x).equals(1.0)).choose(1.0, exp(exponent * log(abs(x))))
    is_whole, is_even = (n.through("floor").equals(n) for n in (exponent, 0.5 * exponent))
    signed = (is_whole & ~is_even).choose(size.through("copysign", x), size)
    return ((x < 0.0) & (x > -math.inf) & ~is_whole).choose(math.nan, signed)


def _sine(x: Lanes, ahead: float = 0.0) -> Lanes:
    """sin(x + 2π ahead). Whole turns are taken away exactly, so x may be of any size."""
    products = [x.widened() * piece for piece in _TURNS_IN_A_RADIAN]
    turns = products[0].like(ahead)
    for product in products:
        turns = turns + (product - product.through("rint"))
        turns = turns - turns.through("rint")
    halves = (2.0 * turns).through("rint")  # -1, 0 or 1
    angle = ((turns - 0.5 * halves) * (1.0 - 2.0 * abs(halves)) * (2 * math.pi)).narrowed()
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    return angle * polynomial(angle * angle, series)


def _softplus(x: Lanes, beta: Lanes, threshold: Lanes) -> Lanes:
    return (x * beta > threshold).choose(x, log1p(exp(x * beta)) / beta)


def _mish(x: Lanes) -> Lanes:
    """x tanh(log(1 + eˣ)), in which the logarithm cancels."""
    power = exp(_at_most(x, 20.0))
    grown = power * (power + 2.0)
    return x * (grown / (grown + 2.0))


def _elu(x: Lanes, alpha: Lanes, scale: Operand, input_scale: Lanes) -> Lanes:
    return (x > 0.0).choose(x, alpha * expm1(x * input_scale)) * scale


def on_levels(x: Lanes, factor: Lanes, low: Lanes, high: Lanes, step: Lanes) -> Lanes:
    """The nearest whole number of steps from `low` to `high`. `factor` is one over a step."""
    return (x * factor).clamp(low, high).through("roundeven") * step


def _is_true(x: Lanes) -> Lanes:
    return ~x.equals(0.0)


def _giving_floats(test: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda *values: test(*values).choose(1.0, 0.0)


# Between a loop's instructions, as in memory, a truth is 1.0 or 0.0.
TESTS: dict[str, Callable[..., Lanes]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Lanes.equals,
    "ne": lambda a, b: ~a.equals(b),
    "logical_not": lambda x: x.equals(0.0),
    "logical_and": lambda a, b: _is_true(a) & _is_true(b),
    "logical_or": lambda a, b: _is_true(a) | _is_true(b),
    "logical_xor": lambda a, b: _is_true(a) ^ _is_true(b),
}
FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: _giving_floats(test) for name, test in TESTS.items()},
    **{name: operator.methodcaller("through", name) for name in ("sqrt", "floor", "ceil")},
    **{function.__name__: function for function in (exp, log, tanh, sigmoid, erf)},
    "div": operator.truediv,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.through("sqrt"),
    "maximum": lambda a, b: ((a > b) | a.is_nan()).choose(a, b),
    "minimum": lambda a, b: ((a < b) | a.is_nan()).choose(a, b),
    "clamp": Lanes.clamp,
    "quantise": on_levels,
    "where": lambda truth, yes, no: truth.equals(0.0).choose(no, yes),
    "cast": lambda x: x,
    "leaky_relu": lambda x, slope: (x > 0.0).choose(x, x * slope),
    "leaky_below_zero": lambda x, slope: (x < 0.0).choose(x * slope, x),
    "hardsigmoid": lambda x, slope, middle: x.multiply_add(slope, middle).clamp(0.0, 1.0),
    "hardswish": lambda x: x * (x + 3.0).clamp(0.0, 6.0) * (1 / 6),
    "pow": _power,
    "expm1": expm1,
    "log1p": log1p,
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.25),
    "round": lambda x: x.through("rint"),
    "sign": lambda x: (x > 0.0).choose(1.0, (x < 0.0).choose(-1.0, 0.0)),
    "softplus": _softplus,
    "log_sigmoid": lambda x: _at_most(x, 0.0) - log1p(exp(-abs(x))),
    "softsign": lambda x: x / (1.0 + abs(x)),
    "mish": _mish,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1.0, 1.0 / alpha),
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": _gelu,
    "gelu_by_tanh": _gelu_by_tanh,
}


class Instruction(NamedTuple):
    """Values are numbered in order: the operands, and then what each instruction gives."""

    function: str
    values: tuple[int, ...]


def evaluated(formula: Sequence[Instruction], operands: Sequence[Lanes]) -> Lanes:
    values, functions = list(operands), FUNCTIONS | ON_INTEGERS | CONVERSIONS
    for function, numbers in formula:
        values.append(functions[function](*(values[n] for n in numbers)))
    return values[-1]
