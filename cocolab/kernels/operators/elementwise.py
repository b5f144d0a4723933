"""The generator of a sum, a scale and a clamp, on tensors that all have one layout."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder
from cocolab.kernels.kernel import (
    Floats,
    Kernel,
    Place,
    Step,
    ceil_div,
    share_out,
)
from cocolab.kernels.layout import Stored

_RUN_VECTORS = 256


class MapArguments(NamedTuple):
    source: Place
    other: Place
    result: Place
    clamp: Floats
    affine: Floats  # a scale and a shift for each run
    vectors: int
    run_vectors: int
    runs: int
    chunk_runs: int


@dataclass(frozen=True)
class Map(Kernel):
    """`clamp(source * scale + shift + other)`, or a part of that, where all have one layout."""

    Arguments = MapArguments

    lanes: int
    scales: bool
    adds: bool

    def emit(self, b: Builder, args: Any) -> None:
        first, lanes = b.chunk * args.chunk_runs, self.lanes
        low, high = b.splat(args.clamp[0], lanes), b.splat(args.clamp[1], lanes)
        with b.range(first, (first + args.chunk_runs).at_most(args.runs)) as run:
            affine = [b.splat(args.affine[2 * run + n], lanes) for n in range(2 * self.scales)]
            start = run * args.run_vectors
            with b.range(start, (start + args.run_vectors).at_most(args.vectors)) as vector:
                at = vector * lanes
                value = b.load(args.source + at, lanes)
                if self.scales:
                    value = b.multiply_add(value, *affine)
                if self.adds:
                    value = b.add(value, b.load(args.other + at, lanes))
                b.store(args.result + at, b.clamp(value, low, high))


def map_step(
    sources: list[Stored],
    result: Stored,
    clamp: tuple[float, float],
    affine: np.ndarray | None,
    lanes: int,
    threads: int,
) -> Step:
    """The sum of one or two sources. `affine` has a row of scale and shift for each channel."""
    layout, run_vectors = result.layout, _RUN_VECTORS
    if affine is not None:  # then a run is a channel, which must be whole vectors
        lanes = math.gcd(lanes, layout.channel_stride)
        run_vectors = layout.channel_stride // lanes
    vectors = ceil_div(result.buffer.floats, lanes)  # the arena rounds every buffer up
    runs = ceil_div(vectors, run_vectors)
    chunks, chunk_runs = share_out(runs, 3 * run_vectors, threads)
    arguments = MapArguments(
        source=sources[0].place(),
        other=sources[-1].place(),
        result=result.place(),
        clamp=np.array(clamp, np.float32),
        affine=np.tile([] if affine is None else affine, (layout.slices, 1)).astype(np.float32),
        vectors=vectors,
        run_vectors=run_vectors,
        runs=runs,
        chunk_runs=chunk_runs,
    )
    return Step(Map(lanes, affine is not None, len(sources) == 2), arguments, chunks)
