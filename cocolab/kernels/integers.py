"""Integers and truths, which lie in the arena as whole floats.

A float holds an integer exactly only up to 2²⁴. So whatever could make a larger one checks its
result, as a lookup checks its index, and sounds an *alarm*: it sets a float at the arena's start.
The kernels then go on harmlessly, and the runtime throws their answer away.
"""

import operator
from collections.abc import Callable
from enum import IntEnum

from llvmlite import ir

from cocolab.kernels.builder import F32, I64, Builder, Int
from cocolab.kernels.vectors import Lanes

INTEGERS_BELOW = 2**24  # in magnitude. No larger result can be rounded to a number below this


class Alarm(IntEnum):
    """Which float of the arena is set. `compiler/export/templates/plan.c` has the same order."""

    INTEGER = 0  # it is too large, or no number at all, as after a division by zero
    INDEX = 1  # it lies outside its axis


def sound(b: Builder, alarm: Alarm, condition: ir.Value) -> None:
    with b.code.if_then(condition, likely=False):
        b.in_arena(Int(b.code, I64(0)))[int(alarm)] = F32(1)


def in_any_lane(truths: Lanes) -> ir.Value:
    code, word = truths.b.code, ir.IntType(truths.value.type.count)
    return code.icmp_unsigned("!=", code.bitcast(truths.value, word), word(0))


def whole(x: Lanes) -> Lanes:
    """Round towards zero, and check. Every lane counts, so none may lie beyond the tensor."""
    sound(x.b, Alarm.INTEGER, in_any_lane(~(abs(x) < float(INTEGERS_BELOW))))
    return x.through("trunc") + 0.0  # no integer is -0.0


def fmod(a: Lanes, b: Lanes) -> Lanes:
    """The remainder with the sign of `a`. No quotient of such integers is rounded to a whole."""
    return a - (a / b).through("trunc") * b


def remainder(a: Lanes, b: Lanes) -> Lanes:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    return (rest * b < 0.0).choose(rest + b, rest)


def _bitwise(combine: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda a, b: combine(a.to_integer(), b.to_integer()).to_float()


def wrapped(x: Lanes, lowest: Lanes, count: Lanes) -> Lanes:
    """Bring an integer into a narrow type, which has `count` values from `lowest` on."""
    return remainder(fmod(x, count) - lowest, count) + lowest


# What a loop can compute on integers alone. Their results still need `whole`.
ON_INTEGERS: dict[str, Callable[..., Lanes]] = {
    "truncate_divide": operator.truediv,
    "floor_divide": lambda a, b: (a / b).through("floor"),
    "fmod": fmod,
    "remainder": remainder,
    "bitwise_and": _bitwise(operator.and_),
    "bitwise_or": _bitwise(operator.or_),
    "bitwise_xor": _bitwise(operator.xor),
}
CONVERSIONS: dict[str, Callable[..., Lanes]] = {"whole": whole, "wrapped": wrapped}
