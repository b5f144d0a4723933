"""Weights and activations as 8-bit integers."""

from dataclasses import dataclass

import numpy as np

LARGEST_WEIGHT, LARGEST_ACTIVATION = 127, 255
SMALLEST_SCALE = 2.0**-60  # so that the product of two scales is still a normal float32
_SCALE_BITS = 16
_ON_A_LEVEL = 2.0**-8  # of a step: as far as float32's rounding can take a weight from its code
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
    def reciprocals(self) -> np.ndarray:
        """What turns an input into steps: one number, or one for each channel."""
        return (np.array(self.gains or (1.0,)) / self.scale).astype(np.float32)


def round_filters(weight: np.ndarray, inside: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Codes from -127 to 127, and a scale for each filter. `inside` are a filter's own axes.

    A filter that is already codes times a scale keeps its values, whatever its largest code is.
    """
    sizes = np.abs(weight)
    largest = sizes.max(inside, keepdims=True)
    sizes /= np.where(largest > 0, largest, 1)
    rows = np.moveaxis(sizes, inside, range(-len(inside), 0)).reshape(largest.size, -1)
    scales = as_scales(largest / _largest_codes(rows).reshape(largest.shape))
    return np.rint(weight / scales).astype(np.int8), scales


def as_scales(steps: np.ndarray) -> np.ndarray:
    """Cut steps down to so few bits that their products with codes are exact."""
    fractions, exponents = np.frexp(steps)
    scales = np.ldexp(np.floor(fractions * 2**_SCALE_BITS), exponents - _SCALE_BITS)
    return np.maximum(scales, SMALLEST_SCALE)


def _largest_codes(shares: np.ndarray) -> np.ndarray:
    """Find for each row of shares up to 1 the greatest code that makes them all whole, or 127."""

    def are_whole(codes: np.ndarray) -> np.ndarray:
        return np.abs(codes - np.rint(codes)).max(axis=-1) <= _ON_A_LEVEL

    codes = np.full(len(shares), LARGEST_WEIGHT, shares.dtype)
    (others,) = np.nonzero(~are_whole(shares * LARGEST_WEIGHT))
    rows, few = shares[others], min(_GLANCE, shares.shape[1])
    glance = np.hstack(
        [rows[:, :few], np.partition(rows, -few)[:, -few:]]
    )  # the first may be zeros
    guesses = codes[others]
    for code in range(1, LARGEST_WEIGHT) if len(others) else ():
        guesses[are_whole(glance * code)] = code
    codes[others] = np.where(are_whole(rows * guesses[:, None]), guesses, LARGEST_WEIGHT)
    return codes


def with_gains(weight: np.ndarray, gains: tuple[float, ...]) -> np.ndarray:
    """The weight that gives the same result from channels that were multiplied by `gains`."""
    if not gains:
        return weight
    by_group = np.array(gains, np.float32).reshape(-1, weight.shape[1])
    by_filter = by_group.repeat(len(weight) // len(by_group), axis=0)
    return weight / by_filter.reshape(by_filter.shape + (1,) * (weight.ndim - 2))
