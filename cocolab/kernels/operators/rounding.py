"""The generator that turns floats into codes, for a tensor whose own layer cannot."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder
from cocolab.kernels.codes import ROUNDING_COLUMNS, rounded, word_of
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Stored


class RoundArguments(NamedTuple):
    source: Place
    source_planes: Int64s  # where the channel of each slot starts
    result: Place
    result_stride: int
    rounding: Floats  # see `Coding.rounding`
    slice_planes: int
    vectors: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class Round(Kernel):
    Arguments = RoundArguments

    dot: Dot

    def emit(self, b: Builder, args: Any) -> None:
        first, width = b.chunk * args.chunk_planes, self.dot.width
        with b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane:
            sources = [args.source + args.source_planes[plane * width + n] for n in range(width)]
            rows = args.rounding + plane % args.slice_planes * (width * ROUNDING_COLUMNS)
            result = args.result + plane * args.result_stride
            with b.range(0, args.vectors) as vector:
                codes = [
                    rounded(b, [b.load(source + vector * b.lanes)], rows + n * ROUNDING_COLUMNS)[0]
                    for n, source in enumerate(sources)
                ]
                b.store(result + vector * b.lanes, word_of(self.dot, codes))


def round_step(source: Stored, result: Stored, lanes: int, threads: int) -> Step:
    """Round floats to codes in the same tiles, whose planes must be whole vectors."""
    reads, coding = source.layout, result.coding
    assert coding is not None and reads.channel_stride % lanes == 0
    slices = np.arange(reads.slices) * reads.slice_stride
    starts = np.add.outer(slices, np.array(coding.channels) * reads.channel_stride)
    planes, vectors = reads.slices * coding.planes, reads.tile[0] * reads.row_stride // lanes
    chunks, chunk_planes = share_out(planes, 3 * coding.dot.width * vectors, threads)
    arguments = RoundArguments(
        source.place(),
        starts,
        result.place(),
        reads.channel_stride,
        coding.rounding(),
        coding.planes,
        vectors,
        planes,
        chunk_planes,
    )
    return Step(Round(coding.dot), arguments, chunks)
