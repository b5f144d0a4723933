"""Checks values as they are copied in, for those that Winograd's method or int8 cannot carry.

`compiler/export/templates/guard.c` does the same for an exported network.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numba
import numpy as np

from cocolab.errors import InputError

# A fill value stands alone: nothing lies between these shares of it, though something lies below.
NEAR, FAR = 1 / 16, 1 / 1024
_MAGNITUDE = np.int32(0x7FFFFFFF)  # of a float's bits, which then compare as the magnitudes do


class NotCarried(InputError):
    """A guard or an alarm refused a value, so the kernels would not give the network's answer."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The kernels cannot carry {what}, so torch would run this call.")


class OutOfRange(NotCarried):
    """An integer is too large for a float, or an index lies outside its axis."""


@dataclass(frozen=True)
class Guard:
    """What one tensor may hold: no NaN, nothing beyond its channel's bounds, and no fill value."""

    low: tuple[float, ...]  # for each channel, or one for all
    high: tuple[float, ...]
    run: int  # so many elements in a row belong to one channel
    plane: int  # so many in a row are one picture; with 0, fill values are not looked for

    def copy(self, array: np.ndarray, result: np.ndarray) -> bool:
        """Copy an array of any layout into a contiguous one, and say whether it passes."""
        if not (array.flags.carray and array.dtype == np.float32):
            array = np.array(array, np.float32, order="C")
        return _copy(array.ravel(), result.ravel(), self.bounds, self.run, self.plane)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Rows of a low and a high bound: first those that hold for all channels, then each's."""
        shared = max(self.low), min(self.high)
        return np.array([shared, *zip(self.low, self.high, strict=True)], np.float32)


def _compiled(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    with contextlib.suppress(RuntimeError):  # raised where Numba finds no folder to write to
        return numba.njit(cache=True, **options)(function)
    return numba.njit(**options)(function)


@_compiled
def _copy(values: np.ndarray, result: np.ndarray, bounds: np.ndarray, run: int, plane: int) -> bool:
    """Copy the values, and check them.

    One pass, which vectorises and waits only for memory, decides for ordinary data.
    """
    low, high, inside, largest = bounds[0, 0], bounds[0, 1], True, np.int32(0)
    for n in range(len(values)):
        result[n] = value = np.float32(values[n])
        inside &= (value >= low) & (value <= high)
        largest = max(largest, np.int32(value.view(np.int32) & _MAGNITUDE))
    if not (inside or _fits_each_channel(result, bounds[1:], run)):
        return False
    return plane == 0 or not _has_fill_value(result, np.int32(largest).view(np.float32), plane)


@_compiled
def _fits_each_channel(values: np.ndarray, bounds: np.ndarray, run: int) -> bool:
    inside, channel = True, 0
    for start in range(0, len(values), run):
        low, high, own = bounds[channel, 0], bounds[channel, 1], values[start : start + run]
        for n in range(len(own)):
            inside &= (own[n] >= low) & (own[n] <= high)
        channel = channel + 1 if channel + 1 < len(bounds) else 0
    return inside


@_compiled
def _has_fill_value(values: np.ndarray, largest: float, plane: int) -> bool:
    """Whether a few values stand far out from the rest, as fill values do.

    Whole planes of large values are a channel in other units, and harm no neighbour.
    """
    near, far = np.float32(NEAR * largest), np.float32(FAR * largest)
    has_small = has_mixed_plane = False
    for start in range(0, len(values), plane):
        own, has_large, has_other, has_middle = values[start : start + plane], False, False, False
        for n in range(len(own)):
            size = abs(own[n])
            has_large |= size >= near
            has_other |= size < near
            has_middle |= (size < near) & (size >= far)
            has_small |= (size < far) & (size > 0)
        if has_middle:  # ordinary data ends here, in its first plane
            return False
        has_mixed_plane |= has_large & has_other
    return has_small and has_mixed_plane
