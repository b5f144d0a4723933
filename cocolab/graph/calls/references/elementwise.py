"""Arithmetic, logic and conversions, one element at a time."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from cocolab.graph.calls.references.dtypes import DTYPES, widening
from cocolab.graph.calls.references.registry import reference

_NAMED_AS_IN_TORCH = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg "
    "Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"
)
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _NAMED_AS_IN_TORCH.split()},
    "BitwiseNot": torch.bitwise_not,
    "Not": torch.logical_not,
}
_BLIND_TO_SIGN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Equal": torch.eq,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}
_ORDERINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}
_VARIADIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Sum": torch.add,
}


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda data_0: functools.reduce(function, data_0)


for _name, _of_one in _UNARY.items():
    reference(_name)(widening(_unary(_of_one), wraps_around=_name == "BitwiseNot"))
for _name, _of_two in (_BLIND_TO_SIGN | _ORDERINGS).items():
    reference(_name)(widening(_binary(_of_two), wraps_around=_name in _BLIND_TO_SIGN))
for _name, _of_two in _VARIADIC.items():
    reference(_name)(widening(_variadic(_of_two)))


@reference("Mean")
def mean(data_0: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, data_0) / len(data_0)


@reference("Sign")
@widening
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


@reference("Div")
@widening
def div(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@reference("Mod")
@widening
def mod(a: Tensor, b: Tensor, fmod: int) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@reference("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if not y.is_floating_point():
        return torch.pow(x, y.long()).to(x.dtype)
    return torch.pow(x if x.is_floating_point() else x.double(), y).to(x.dtype)


@reference("BitShift")
@widening
def bit_shift(x: Tensor, y: Tensor, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@reference("Clip")
@widening
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = (
        None if bound is None else torch.as_tensor(bound, dtype=x.dtype).reshape(())
        for bound in (min, max)
    )
    return x if low is None and high is None else torch.clamp(x, low, high)


@reference("IsInf")
def is_inf(x: Tensor, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@reference("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


_FOR_FLOAT8 = ("saturate", "round_mode")


@reference("Cast", ignores=_FOR_FLOAT8)
def cast(x: Tensor, to: int) -> Tensor:
    return x.to(DTYPES[to])


@reference("CastLike", ignores=_FOR_FLOAT8)
def cast_like(x: Tensor, target_type: Tensor) -> Tensor:
    return x.to(target_type.dtype)


@reference("BitCast")
def bit_cast(x: Tensor, to: int) -> Tensor:
    if DTYPES[to].itemsize != x.dtype.itemsize:
        raise ValueError(f"{DTYPES[to]} is of another width")
    return x.view(DTYPES[to])


@reference("Identity")
def identity(x: Tensor) -> Tensor:
    return x
