"""The generator of GroupNorm, and so of instance normalisation.

Each plane of a group is read twice for its mean and its variance, and stays in the cache meanwhile.
The variance comes from differences, as the mean of the squares would lose its digits. Those moments
give the group's own, and a third reading gives the result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import Builder, Int, Vectors
from cocolab.kernels.epilogue import NO_TABLE, Activation, Clamp, Epilogue, epilogue_arguments
from cocolab.kernels.kernel import Buffer, Floats, Int32s, Kernel, Place, Step, ceil_div, share_out
from cocolab.kernels.layout import Stored
from cocolab.kernels.operators.layer_norm_softmax import total_of
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vectors import Lanes

_TOGETHER = 4  # cells of a row, so that no sum waits for the one before
_ENOUGH_GROUPS = 4  # for each thread, to share them out whole


class GroupNormArguments(NamedTuple):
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
    moments: Place  # for each plane, a vector of its mean and one of its variance
    scale: Floats
    shift: Floats
    numbers: Floats  # epsilon, 1 / pixels, and 1 / the planes of a group
    rows: int
    cols: int
    channels: int
    group_planes: int
    planes: int
    chunk_planes: int
    activation: Floats = NO_TABLE  # by plane


@dataclass(frozen=True)
class GroupNorm(Kernel):
    """One step measures and applies if its chunks are whole groups. Otherwise it takes two."""

    Arguments = GroupNormArguments

    epilogue: Epilogue
    lanes_are_samples: bool
    is_long: bool = False  # see `summed`
    measures: bool = True
    applies: bool = True

    def emit(self, b: Builder, args: Any) -> None:
        first, size = b.chunk * args.chunk_planes, args.group_planes
        stop = (first + args.chunk_planes).at_most(args.planes)
        with b.range(first // size, (stop - 1) // size + 1) as group:
            base = group * size
            own = first - first.at_most(base), (stop - base).at_most(size)
            if self.measures:
                with b.range(*own) as n:
                    self._measure(b, args, base + n)
            if self.applies:
                mean, deviation = self._of_group(b, args, base)
                with b.range(*own) as n:
                    self._apply(b, args, base + n, mean, deviation)

    def _measure(self, b: Builder, args: Any, plane: Int) -> None:
        x, share = _cells(b, args, plane), _spread(b, args.numbers[1])
        mean = self._total(b, args, x) * share
        variance = self._total(b, args, lambda cell: (x(cell) - mean).squared()) * share
        for n, moment in enumerate((mean, variance)):
            b.store(args.moments + (2 * plane + n) * b.lanes, moment.value)

    def _of_group(self, b: Builder, args: Any, base: Int) -> tuple[Lanes, Lanes]:
        """The mean and the deviation of the group that starts at this plane."""

        def moment(plane: Int, n: int) -> Lanes:
            return Lanes(b, b.load(args.moments + (2 * (base + plane) + n) * b.lanes))

        def average(term: Callable[[Int], Lanes]) -> Lanes:
            total = total_of(b, term, args.group_planes, b.lanes, is_long=self.is_long)
            return total * _spread(b, args.numbers[2])

        mean = average(lambda plane: moment(plane, 0))
        variance = average(lambda plane: moment(plane, 1) + (moment(plane, 0) - mean).squared())
        return mean, (variance + _spread(b, args.numbers[0])).through("sqrt")

    def _apply(self, b: Builder, args: Any, plane: Int, mean: Lanes, deviation: Lanes) -> None:
        x, channel = _cells(b, args, plane), plane % args.channels
        factor = _spread(b, args.scale[channel]) / deviation
        shift = _spread(b, args.shift[channel])

        def write(cells: list[Int]) -> None:
            values = [(x(cell) - mean).multiply_add(factor, shift).value for cell in cells]
            self.epilogue.store(b, args, plane, [values], [cell * b.lanes for cell in cells])

        count = args.rows * args.cols
        with b.range(0, count // _TOGETHER) as turn:
            write([turn * _TOGETHER + n for n in range(_TOGETHER)])
        with b.range(count - count % _TOGETHER, count) as cell:
            write([cell])

    def _total(self, b: Builder, args: Any, term: Callable[[Int], Lanes]) -> Lanes:
        """Over the pixels that lie inside the picture, in each lane of their sample."""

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
        for power in range(0 if self.lanes_are_samples else b.lanes.bit_length() - 1):
            total = b.add(total, b.shuffle(total, np.arange(b.lanes) ^ 1 << power))
        return Lanes(b, total)


def _spread(b: Builder, scalar: Any) -> Lanes:
    return Lanes(b, b.splat(scalar))


def _cells(b: Builder, args: Any, plane: Int) -> Callable[[Int], Lanes]:
    source = args.source + plane * args.result_stride
    return lambda cell: Lanes(b, b.load(source + cell * b.lanes))


def group_norm_steps(
    groups: int,
    affine: list[np.ndarray],
    epsilon: float,
    clamp: Clamp,
    source: Stored,
    result: Stored,
    residual: Stored | None,
    activation: Activation | None,
    threads: int,
) -> list[Step]:
    """All three have the same tiles. `affine` is a scale and a shift."""
    layout = source.layout
    (rows, cols), channels = layout.tile, layout.shape[1]
    planes, size = layout.slices * channels, channels // groups
    is_uneven = planes // size % threads and planes // size < _ENOUGH_GROUPS * threads
    together = 1 if is_uneven else size
    _, each = share_out(planes // together, 4 * rows * cols * together, threads)
    chunk_planes = each * together
    if activation:
        activation = activation._replace(numbers=np.tile(activation.numbers, (layout.slices, 1)))
    arguments = GroupNormArguments(
        source.place(),
        layout.lines(0, Window(), rows)[1],
        layout.lines(1, Window(), cols)[1],
        **epilogue_arguments(clamp, result, residual, activation),
        moments=Place(Buffer(2 * planes * layout.grid.lanes)),
        scale=affine[0],
        shift=affine[1],
        numbers=np.array([epsilon, 1 / math.prod(layout.shape[2:]), 1 / size], np.float32),
        rows=rows,
        cols=cols,
        channels=channels,
        group_planes=size,
        planes=planes,
        chunk_planes=chunk_planes,
    )
    is_long = max(rows, cols, size) > _TOGETHER * LONGEST_PLAIN_SUM
    epilogue = Epilogue.for_tensors(result, residual, activation)
    kernel = GroupNorm(epilogue, layout.grid.samples > 1, is_long)
    chunks = ceil_div(planes, chunk_planes)
    if chunk_planes % size == 0:
        return [Step(kernel, arguments, chunks, in_place=bool(residual), over_source=not residual)]
    halves = replace(kernel, applies=False), replace(kernel, measures=False)
    return [Step(half, arguments, chunks) for half in halves]
