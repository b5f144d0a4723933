"""Winograd's transforms along one axis, on vectors of floats or of integers.

F(2, 3) evaluates polynomials at 0, 1, -1 and infinity. F(4, 3) adds 2 and -2, and F(4, 4) also 1/2.
"""

import math

import numpy as np

from cocolab.graph.winograd import TRANSFORMS
from cocolab.kernels.builder import Builder, Vector, Vectors

_POINTS, _EXTRA_POINT = (0, 1, -1, 2, -2), 0.5


def weight_transform(side: int, taps: int) -> np.ndarray:
    """The matrix G, with a row for each point."""
    if taps == 3:
        return np.array(TRANSFORMS[side].weights)
    points = (*_POINTS, _EXTRA_POINT)
    rows = [p ** np.arange(taps) / math.prod(p - q for q in points if q != p) for p in points]
    return np.insert(rows, len(_POINTS), np.eye(taps)[-1], axis=0)


def transform_input(b: Builder, d: Vectors) -> Vectors:
    """Bᵀ d."""
    if len(d) == 4:
        minus = b.subtract
        return [minus(d[0], d[2]), b.add(d[1], d[2]), minus(d[2], d[1]), minus(d[1], d[3])]
    if len(d) == 7:  # the extra point gives every other row's polynomial one more factor
        factored = [b.add_times(d[n + 1], -_EXTRA_POINT, d[n]) for n in range(6)]
        return transform_input(b, factored) + transform_input(b, d[:6])[-1:]
    even, odd = b.add_times(d[4], -4, d[2]), b.add_times(d[3], -4, d[1])
    near, far = b.subtract(d[4], d[2]), b.subtract(d[3], d[1])
    return [
        b.add_times(near, 4, b.subtract(d[0], d[2])),
        b.add(even, odd),
        b.subtract(even, odd),
        b.add_times(near, 2, far),
        b.add_times(near, -2, far),
        b.add_times(b.subtract(d[5], d[3]), -4, far),
    ]


def transform_output(b: Builder, m: Vectors, last_times: int = 1) -> Vectors:
    """Aᵀ m. In F(4, 3), the point at infinity counts `last_times`."""
    if len(m) == 7:
        usual = enumerate(transform_output(b, m[:6]))
        return [b.add_times(total, _EXTRA_POINT**power, m[6]) for power, total in usual]
    ones, odd_ones = b.add(m[1], m[2]), b.subtract(m[1], m[2])
    if len(m) == 4:
        return [b.add(m[0], ones), b.subtract(odd_ones, m[3])]
    twos, odd_twos = b.add(m[3], m[4]), b.subtract(m[3], m[4])
    last: Vector = b.add_times(odd_ones, 8, odd_twos)
    return [
        b.add(b.add(m[0], ones), twos),
        b.add_times(odd_ones, 2, odd_twos),
        b.add_times(ones, 4, twos),
        b.add_times(last, last_times, m[5]),
    ]
