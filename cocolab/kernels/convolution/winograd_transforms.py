"""Winograd's three transforms along one axis, for 4 outputs of a filter with 3 or 4 taps.

They evaluate polynomials at 0, 1, -1, 2, -2 and infinity, and for 4 taps also at 1/2.
"""

import math

import numpy as np

from cocolab.kernels.builder import Builder, Vector, Vectors

SQUARE = 4
_POINTS, _EXTRA_POINT = (0, 1, -1, 2, -2), 0.5


def weight_transform(taps: int) -> np.ndarray:
    """The matrix G, with a row for each point."""
    points = (*_POINTS, _EXTRA_POINT)[: SQUARE + taps - 2]
    rows = [p ** np.arange(taps) / math.prod(p - q for q in points if q != p) for p in points]
    return np.insert(rows, len(_POINTS), np.eye(taps)[-1], axis=0)


def transform_input(b: Builder, d: Vectors) -> Vectors:
    """Bᵀ d."""
    if len(d) == 7:  # the extra point gives every other row's polynomial one more factor
        factored = [_plus(b, d[n + 1], -_EXTRA_POINT, d[n]) for n in range(6)]
        return transform_input(b, factored) + transform_input(b, d[:6])[-1:]
    even, odd = _plus(b, d[4], -4.0, d[2]), _plus(b, d[3], -4.0, d[1])
    near, far = b.subtract(d[4], d[2]), b.subtract(d[3], d[1])
    return [
        _plus(b, near, 4.0, b.subtract(d[0], d[2])),
        b.add(even, odd),
        b.subtract(even, odd),
        _plus(b, near, 2.0, far),
        _plus(b, near, -2.0, far),
        _plus(b, b.subtract(d[5], d[3]), -4.0, far),
    ]


def transform_output(b: Builder, m: Vectors) -> Vectors:
    """Aᵀ m."""
    if len(m) == 7:
        usual = enumerate(transform_output(b, m[:6]))
        return [_plus(b, total, _EXTRA_POINT**power, m[6]) for power, total in usual]
    ones, twos = b.add(m[1], m[2]), b.add(m[3], m[4])
    odd_ones, odd_twos = b.subtract(m[1], m[2]), b.subtract(m[3], m[4])
    return [
        b.add(b.add(m[0], ones), twos),
        _plus(b, odd_ones, 2.0, odd_twos),
        _plus(b, ones, 4.0, twos),
        b.add(_plus(b, odd_ones, 8.0, odd_twos), m[5]),
    ]


def _plus(b: Builder, total: Vector, times: float, value: Vector) -> Vector:
    return b.multiply_add(value, b.splat(times), total)
