"""The generator of instance normalisation.

A plane is read three times, for its mean, its variance and the result, and stays in the cache
meanwhile. The variance comes from differences, as the mean of the squares would lose its digits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import I32, Builder, Int, Vectors
from cocolab.kernels.epilogue import Clamp, Epilogue, epilogue_arguments
from cocolab.kernels.kernel import Floats, Int32s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Stored
from cocolab.kernels.operators.layer_norm_softmax import total_of
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vectors import Lanes, split

_TOGETHER = 4  # cells of a row, so that no sum waits for the one before


class InstanceNormArguments(NamedTuple):
    source: Place
    row_masks: Int32s  # see `Layout.lines`
    col_masks: Int32s
    result: Place  # these seven: see `epilogue_arguments`
    result_stride: int
    result_pitch: int
    residual: Place
    has_residual: int
    clamp: Floats
    clamped_sides: int
    scale: Floats
    shift: Floats
    numbers: Floats  # epsilon, and 1 / pixels
    rows: int
    cols: int
    channels: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class InstanceNorm(Kernel):
    Arguments = InstanceNormArguments

    lanes_are_samples: bool
    is_long: bool = False  # see `summed`

    def emit(self, b: Builder, args: Any) -> None:
        def spread(scalar: Any) -> Lanes:
            return Lanes(b, b.splat(scalar))

        first = b.chunk * args.chunk_planes
        with b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane:
            start, channel = plane * args.result_stride, plane % args.channels

            def x(cell: Int) -> Lanes:
                return Lanes(b, b.load(args.source + (start + cell * b.lanes)))

            def squared_difference(cell: Int) -> Lanes:
                difference = x(cell) - mean
                return difference * difference

            epsilon, share = spread(args.numbers[0]), spread(args.numbers[1])
            mean = self._total(b, args, x) * share
            variance = self._total(b, args, squared_difference) * share
            factor = spread(args.scale[channel]) / (variance + epsilon).through("sqrt")
            shift = spread(args.shift[channel])

            def write(cells: list[Int]) -> None:
                values = [(x(cell) - mean).multiply_add(factor, shift).value for cell in cells]
                Epilogue().store(b, args, plane, [values], [cell * b.lanes for cell in cells])

            count = args.rows * args.cols
            with b.range(0, count // _TOGETHER) as turn:
                write([turn * _TOGETHER + n for n in range(_TOGETHER)])
            with b.range(count - count % _TOGETHER, count) as cell:
                write([cell])

    def _total(self, b: Builder, args: Any, term: Callable[[Int], Lanes]) -> Lanes:
        """Over the pixels that lie inside the picture."""

        def of_row(row: Int) -> Lanes:
            def add_cell(col: Int, sums: Vectors) -> Vectors:
                mask = b.load(args.col_masks + col * b.lanes)
                kept = b.keep(term(row * args.cols + col).value, mask)
                return [*sums[1:], b.add(sums[0], kept)]

            zeros = [b.splat(0.0)] * _TOGETHER
            if self.is_long:
                sums = summed(b, 0, args.cols, zeros, add_cell, is_long=True)
            else:
                sums = b.unrolled(_TOGETHER, 0, args.cols, zeros, add_cell)
            total = sum((Lanes(b, each) for each in sums[1:]), Lanes(b, sums[0]))
            return Lanes(b, b.keep(total.value, b.load(args.row_masks + row * b.lanes)))

        total = total_of(b, of_row, args.rows, b.lanes, is_long=self.is_long).value
        if self.lanes_are_samples:
            return Lanes(b, total)
        while total.type.count > 1:
            total = b.add(*split(b, total, 2))
        return Lanes(b, b.splat(b.code.extract_element(total, I32(0))))


def instance_norm_step(
    affine: list[np.ndarray],
    epsilon: float,
    clamp: Clamp,
    source: Stored,
    result: Stored,
    residual: Stored | None,
    threads: int,
) -> Step:
    """All three have the same tiles. `affine` is a scale and a shift."""
    layout = source.layout
    (rows, cols), channels = layout.tile, layout.shape[1]
    planes = layout.slices * channels
    chunks, chunk_planes = share_out(planes, 4 * rows * cols, threads)
    arguments = InstanceNormArguments(
        source.place(),
        layout.lines(0, Window(), rows)[1],
        layout.lines(1, Window(), cols)[1],
        **epilogue_arguments(clamp, result, residual),
        scale=affine[0],
        shift=affine[1],
        numbers=np.array([epsilon, 1 / math.prod(layout.shape[2:])], np.float32),
        rows=rows,
        cols=cols,
        channels=channels,
        planes=planes,
        chunk_planes=chunk_planes,
    )
    kernel = InstanceNorm(layout.grid.samples > 1, max(rows, cols) > _TOGETHER * LONGEST_PLAIN_SUM)
    return Step(kernel, arguments, chunks, in_place=bool(residual))
