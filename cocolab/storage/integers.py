"""Weights and activations as 8-bit integers."""

from dataclasses import dataclass

import numpy as np

LARGEST_WEIGHT, LARGEST_ACTIVATION = 127, 255
FEWEST_CHANNELS = 5  # with fewer, as in a stem or a depthwise layer, a convolution gains nothing
SMALLEST_SCALE = 2.0**-60  # so that the product of two scales is still a normal float32
_SCALE_BITS = 16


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

    A scale has so few bits that `codes * scales` is exact, so rounding again changes nothing.
    """
    fractions, exponents = np.frexp(np.abs(weight).max(inside, keepdims=True) / LARGEST_WEIGHT)
    scales = np.ldexp(np.floor(fractions * 2**_SCALE_BITS), exponents - _SCALE_BITS)
    scales = np.maximum(scales, SMALLEST_SCALE)
    return np.rint(weight / scales).astype(np.int8), scales


def with_gains(weight: np.ndarray, gains: tuple[float, ...]) -> np.ndarray:
    """The weight that gives the same result from channels that were multiplied by `gains`."""
    if not gains:
        return weight
    by_group = np.array(gains, np.float32).reshape(-1, weight.shape[1])
    by_filter = by_group.repeat(len(weight) // len(by_group), axis=0)
    return weight / by_filter.reshape(by_filter.shape + (1,) * (weight.ndim - 2))
