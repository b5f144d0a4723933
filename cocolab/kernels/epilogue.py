"""What happens to a convolution's sums on their way to memory."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cocolab.graph.operators import UNBOUNDED
from cocolab.kernels.builder import Builder, Int, Vector, Vectors
from cocolab.kernels.layout import Stored

Clamp = tuple[float, float] | None


def epilogue_arguments(clamp: Clamp, result: Stored, residual: Stored | None) -> dict[str, Any]:
    """Those that every kernel with an epilogue has, for the first slice of the batch."""
    return clamp_arguments(clamp) | {
        "result": result.place(),
        "result_stride": result.layout.channel_stride,
        "result_pitch": result.layout.row_stride,
        "residual": (residual or result).place(),
        "has_residual": residual is not None,
    }


def clamp_arguments(clamp: Clamp) -> dict[str, Any]:
    low, high = clamp or UNBOUNDED
    return {
        "clamp": np.array((low, high), np.float32),
        "clamped_sides": 2 if high < math.inf else int(low > -math.inf),
    }


def finished(b: Builder, args: Any, sums: Vectors, places: Sequence[Int]) -> Vectors:
    """With the residual at these places added, and clamped. An absent bound costs nothing."""

    def with_residual() -> Vectors:
        pairs = zip(sums, places, strict=True)
        return [b.add(total, b.load(args.residual + place)) for total, place in pairs]

    totals = sums
    if args.residual is not None:
        totals = b.switch(args.has_residual > 0, [lambda: sums, with_residual])

    def bounded(limit: Callable[..., Vector], sides: int) -> Vectors:
        bounds = [b.splat(args.clamp[side]) for side in range(sides)]
        return [limit(total, *bounds) for total in totals]

    cases = [partial(bounded, b.at_least, 1), partial(bounded, b.clamp, 2)]
    return b.switch(args.clamped_sides, [lambda: totals, *cases])


def store_finished(b: Builder, args: Any, sums: Vectors, places: Sequence[Int]) -> None:
    for total, place in zip(finished(b, args, sums, places), places, strict=True):
        b.store(args.result + place, total)
