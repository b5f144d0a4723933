"""The average of each whole plane of a picture that lies in tiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from cocolab.graph.windows import Window
from cocolab.kernels.builder import I32, Builder, Int, Vector, Vectors
from cocolab.kernels.kernel import Floats, Int32s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Stored
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed


class GlobalAverageArguments(NamedTuple):
    source: Place
    source_stride: int
    row_masks: Int32s  # see `Layout.lines`
    col_masks: Int32s
    rows: int
    cols: int
    result: Place
    pixels: Floats
    channels: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class GlobalAverage(Kernel):
    """Each lane sums its own tile, and then the lanes of each sample are added up."""

    Arguments = GlobalAverageArguments

    samples: int  # in a vector
    is_long: bool = False  # see `summed`

    def emit(self, b: Builder, args: Any) -> None:
        first, zero = b.chunk * args.chunk_planes, b.splat(0.0)
        with b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane:
            source = args.source + plane * args.source_stride

            def add_row(row: Int, total: Vectors) -> Vectors:
                def add_cell(col: Int, own: Vectors) -> Vectors:
                    cell = b.load(source + (row * args.cols + col) * b.lanes)
                    return [b.add(own[0], b.keep(cell, b.load(args.col_masks + col * b.lanes)))]

                (own,) = summed(b, 0, args.cols, [zero], add_cell, is_long=self.is_long)
                return [b.add(total[0], b.keep(own, b.load(args.row_masks + row * b.lanes)))]

            (total,) = summed(b, 0, args.rows, [zero], add_row, is_long=self.is_long)
            while total.type.count > self.samples:
                total = _sums_of_pairs(b, total)
            means = b.code.fdiv(total, b.splat(args.pixels[0], self.samples))
            first_sample, channel = plane // args.channels * self.samples, plane % args.channels
            for lane in range(self.samples):
                at = (first_sample + lane) * args.channels + channel
                args.result[at] = b.code.extract_element(means, I32(lane))


def _sums_of_pairs(b: Builder, value: Vector) -> Vector:
    lanes, half = list(range(value.type.count)), ir.VectorType(I32, value.type.count // 2)
    return b.add(*(b.code.shuffle_vector(value, value, half(lanes[n::2])) for n in (0, 1)))


def global_average_step(source: Stored, result: Stored, threads: int) -> Step:
    """The result is plain."""
    layout = source.layout
    (rows, cols), (_, channels, height, width) = layout.tile, layout.shape
    planes = layout.slices * channels
    chunks, chunk_planes = share_out(planes, 2 * rows * cols + 10, threads)
    arguments = GlobalAverageArguments(
        source=source.place(),
        source_stride=layout.channel_stride,
        row_masks=layout.lines(0, Window(), rows)[1],
        col_masks=layout.lines(1, Window(), cols)[1],
        rows=rows,
        cols=cols,
        result=result.place(),
        pixels=np.array([height * width], np.float32),
        channels=channels,
        planes=planes,
        chunk_planes=chunk_planes,
    )
    kernel = GlobalAverage(layout.grid.samples, max(rows, cols) > LONGEST_PLAIN_SUM)
    return Step(kernel, arguments, chunks)
