"""Weights and activations as 8-bit integers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

LARGEST_WEIGHT, LARGEST_ACTIVATION = 127, 255
SMALLEST_SCALE = 2.0**-60  # so that the product of two scales is still a normal float32
_SCALE_BITS = 16
_ON_A_LEVEL = 2.0**-8  # of a step: as far as float32's rounding can take a weight from its code
_EXACTLY = 2.0**-12  # the same, where nothing but rounding may lie between them
_LONGEST_WITH_128 = 2**16  # a longer filter's sum could overflow
_SLAB = 2**16  # weights that are rounded at a time, within the cache
_GLANCE = 16  # of a filter's weights, which show what its step could be


@dataclass(frozen=True)
class Levels:
    """The 256 values that a layer's input is rounded to: `scale * (code - zero_point)`.

    With `gains`, each channel is first multiplied by its own, and its weights are divided by that.
    """

    scale: float
    zero_point: int
    gains: tuple[float, ...] = ()

    @classmethod
    def spanning(cls, low: float, high: float, gains: tuple[float, ...] = ()) -> "Levels":
        """For a range that includes zero. Zero is a level, so that padding is exact."""
        scale = float(np.float32(max((high - low) / LARGEST_ACTIVATION, SMALLEST_SCALE)))
        return cls(scale, round(-low / scale), gains)

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest level and the highest."""
        return -self.zero_point * self.scale, (LARGEST_ACTIVATION - self.zero_point) * self.scale

    @property
    def reciprocals(self) -> np.ndarray:
        """What turns an input into steps: one number, or one for each channel."""
        return (np.array(self.gains or (1.0,)) / self.scale).astype(np.float32)


def round_filters(weight: np.ndarray, inside: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Codes from -127 to 127, and a scale for each filter. `inside` are a filter's own axes.

    A filter that is already codes times a scale keeps its codes, whatever the largest is, or -128.
    """
    scales, codes = as_scales(_steps(weight, inside)), np.empty_like(weight, np.int8)
    for own_codes, steps in _in_steps(weight, scales, codes):
        own_codes[...] = np.rint(steps)
    return codes, scales


def exact_filters(
    weight: np.ndarray, inside: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The codes and scales whose product the weight already is, or None if there are none."""
    scales = np.maximum(_steps(weight, inside), SMALLEST_SCALE)
    codes = np.empty_like(weight, np.int8)
    for own_codes, steps in _in_steps(weight, scales, codes):
        whole = np.rint(steps)
        if not (np.abs(steps - whole) <= _EXACTLY).all():
            return None
        own_codes[...] = whole
    return codes, scales


def codes_and_scales(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a kernel multiplies by, for a weight that has its filters along the first axis."""
    inside = tuple(range(1, weight.ndim))
    return exact_filters(weight, inside) or round_filters(weight, inside)


def _steps(weight: np.ndarray, inside: tuple[int, ...]) -> np.ndarray:
    """What one code is worth in each filter."""
    rows = np.moveaxis(weight, inside, range(-len(inside), 0))
    highest = weight.max(inside, keepdims=True)
    largest = np.maximum(highest, -weight.min(inside, keepdims=True))
    rows = rows.reshape(largest.size, -1)
    may_reach_128 = (highest < largest).ravel() & (rows.shape[1] <= _LONGEST_WITH_128)
    codes = _largest_codes(rows, largest.reshape(-1, 1), may_reach_128)
    return largest / codes.reshape(largest.shape)


def _in_steps(
    weight: np.ndarray, scales: np.ndarray, codes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each slab of `codes`, with its weights over their scales."""
    slabs = weight.size // _SLAB + 1
    each = (
        np.array_split(x, slabs) for x in (codes, weight, np.broadcast_to(scales, weight.shape))
    )
    for own_codes, own, own_scales in zip(*each, strict=True):
        yield own_codes, own / own_scales


def as_scales(steps: np.ndarray) -> np.ndarray:
    """Cut steps down to so few bits that their products with codes are exact."""
    fractions, exponents = np.frexp(steps)
    scales = np.ldexp(np.floor(fractions * 2**_SCALE_BITS), exponents - _SCALE_BITS)
    return np.maximum(scales, SMALLEST_SCALE)


def _largest_codes(rows: np.ndarray, largest: np.ndarray, may_reach_128: np.ndarray) -> np.ndarray:
    """Find for each row the greatest code of its largest weight that makes all whole, or 127."""
    largest = np.where(largest > 0, largest, 1)

    def are_whole(codes: np.ndarray) -> np.ndarray:
        return np.abs(codes - np.rint(codes)).max(axis=0) <= _ON_A_LEVEL

    def guess(glance: np.ndarray, otherwise: int) -> np.ndarray:
        """The greatest code below 127 that suits a few shares of each row, or else 128."""
        guesses, shares = np.full(len(glance), otherwise, rows.dtype), glance.T.copy()
        for code in (LARGEST_WEIGHT + 1, *range(1, LARGEST_WEIGHT)) if len(glance) else ():
            guesses[are_whole(shares * code)] = code
        return guesses

    # A few weights rule out every other code for most rows, which then need not be read.
    (others,) = np.nonzero(guess(np.abs(rows[:, :: rows.shape[1] // _GLANCE | 1]) / largest, 0))
    shares = np.abs(rows[others]) / largest[others]
    is_open = ~are_whole(shares.T * LARGEST_WEIGHT)
    others, shares, few = others[is_open], shares[is_open], min(_GLANCE, rows.shape[1])
    glance = np.hstack([shares[:, :few], np.partition(shares, -few)[:, -few:]])  # past any zeros
    codes, guesses = np.full(len(rows), LARGEST_WEIGHT, rows.dtype), guess(glance, LARGEST_WEIGHT)
    codes[others] = np.where(are_whole(shares.T * guesses), guesses, LARGEST_WEIGHT)
    return np.where(may_reach_128, codes, np.minimum(codes, LARGEST_WEIGHT))


def with_gains(weight: np.ndarray, gains: tuple[float, ...]) -> np.ndarray:
    """The weight that gives the same result from channels that were multiplied by `gains`."""
    if not gains:
        return weight
    by_group = np.array(gains, np.float32).reshape(-1, weight.shape[1])
    by_filter = by_group.repeat(len(weight) // len(by_group), axis=0)
    return weight / by_filter.reshape(by_filter.shape + (1,) * (weight.ndim - 2))
