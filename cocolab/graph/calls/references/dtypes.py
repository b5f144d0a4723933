"""ONNX's element types, and the ones that torch stores but does not compute with."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.support.torch_private import pytree

DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
    16: torch.bfloat16,
}
_UNSUPPORTED = {
    0: "undefined",
    8: "string",
    14: "complex64",
    15: "complex128",
    17: "float8e4m3fn",
    18: "float8e4m3fnuz",
    19: "float8e5m2",
    20: "float8e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4e2m1",
    24: "float8e8m0",
    25: "uint2",
    26: "int2",
}
_STORED_ONLY = (torch.uint16, torch.uint32, torch.uint64)


def type_name(number: int) -> str:
    """What to call an element type that is not in `DTYPES`."""
    return _UNSUPPORTED.get(number, f"number {number}")


def dtype_of(number: int, owner: str) -> torch.dtype:
    if number not in DTYPES:
        raise InputError(f"{owner} has the type {type_name(number)}, which is not supported.")
    return DTYPES[number]


def precise(x: Tensor) -> Tensor:
    """In a type that sums and roots can be taken in: float32 for halves, float64 for integers."""
    return x.to(
        torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.float64
    )


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of an integer type."""
    limits = torch.iinfo(dtype)
    exact = x.double() if limits.bits > 16 else x.float()
    return exact.round().clamp(limits.min, limits.max).to(dtype)


def widening(function: Callable[..., Tensor], wraps_around: bool = False) -> Callable[..., Tensor]:
    """Let a function take uint16, uint32 and uint64, by computing in int64.

    The upper half of uint64 turns negative there, which is right only where overflow
    `wraps_around`, as in a sum.
    """

    def widened(x: Tensor) -> Tensor:
        if x.dtype == torch.uint64 and not wraps_around and bool((x.long() < 0).any()):
            raise InputError("uint64 values from 2**63 up are not supported.")
        return x.long() if x.dtype in _STORED_ONLY else x

    @wraps(function)
    def computed(**arguments: Any) -> Tensor:
        first = next(iter(arguments.values()))
        dtype = (first[0] if isinstance(first, list) else first).dtype
        if dtype not in _STORED_ONLY:
            return function(**arguments)
        result = function(**pytree.tree_map_only(Tensor, widened, arguments))
        return result if result.dtype == torch.bool else result.to(dtype)

    return computed
