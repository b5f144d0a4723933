"""Winograd's 3x3 convolution, F(4x4, 3x3): 36 multiplications for 16 outputs rather than 144.

    for each few squares of 4x4 outputs:
        for each channel:  V = Bᵀ d B        <- d is the 6x6 input under a square
        for each group of filters:
            for each of the 36 places:  M = the sum over channels of U * V
            outputs = Aᵀ M A

U = G g Gᵀ is made from the weights g beforehand, and has no zeros even where g has.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.epilogue import epilogue_arguments, finished
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, Step, ceil_div
from cocolab.kernels.layer import Layer
from cocolab.kernels.layout import Stored
from cocolab.storage.rows import stack_filters

SQUARE, SPAN = 4, 6
PLACES = SPAN * SPAN
# From evaluating at 0, 1, -1, 2, -2 and infinity.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_WEIGHTS_AHEAD = 512  # floats


class WinogradArguments(NamedTuple):
    source: Place
    source_stride: int
    row_offsets: Int64s  # see `Layout.lines`
    row_masks: Int32s
    col_offsets: Int64s
    col_masks: Int32s
    result: Place
    result_stride: int
    result_pitch: int
    residual: Place
    has_residual: int
    clamp: Floats
    clamped_sides: int
    bias: Floats
    weights: Floats  # [group, place, channel, filter]
    filters: int
    channels: int
    rows: int
    cols: int
    corners: Int32s  # top and left of each square; a chunk takes a few of them
    group_splits: Int32s
    group_runs: int


@dataclass(frozen=True)
class Winograd(Kernel):
    Arguments = WinogradArguments

    squares: int
    filters: int
    unroll: int

    def scratch_vectors(self, channels: int) -> int:
        return PLACES * (1 + self.squares * (self.filters + channels)) + 2 * PLACES

    def emit(self, b: Builder, args: Any) -> None:
        corners = args.corners + b.chunk // args.group_runs * (2 * self.squares)
        run = b.chunk % args.group_runs
        halfway, sums = b.scratch, b.scratch + PLACES * b.lanes
        inputs = sums + PLACES * self.squares * self.filters * b.lanes
        # The two spare vectors keep the 36 places from sharing one set of the cache.
        place_stride = (args.channels * self.squares + 2) * b.lanes
        with b.range(0, args.channels) as channel, b.range(0, self.squares) as square:
            target = inputs + (channel * self.squares + square) * b.lanes
            plane = args.source + channel * args.source_stride
            self._transform_input(
                b, args, plane, corners + 2 * square, halfway, target, place_stride
            )
        with b.range(args.group_splits[run], args.group_splits[run + 1]) as group:
            with b.range(0, PLACES) as place:
                weights = args.weights + (group * PLACES + place) * args.channels * self.filters
                totals = self._multiply(b, args, inputs + place * place_stride, weights)
                for n, total in enumerate(totals):
                    b.store(sums + (place + n * PLACES) * b.lanes, total)
            first = group * self.filters
            with (
                b.range(0, (args.filters - first).at_most(self.filters)) as f,
                b.range(0, self.squares) as square,
            ):
                own = sums + (f * self.squares + square) * (PLACES * b.lanes)
                self._transform_output(b, args, own, corners + 2 * square, first + f, halfway)

    @staticmethod
    def _transform_input(
        b: Builder,
        args: Any,
        plane: Pointer,
        corner: Pointer,
        halfway: Pointer,
        target: Pointer,
        stride: Int,
    ) -> None:
        top, left = corner[0], corner[1]
        with b.range(0, SPAN) as row:
            line = plane + args.row_offsets[top + row]
            row_mask = b.load(args.row_masks + (top + row) * b.lanes)
            cells = [
                b.keep(
                    b.load(line + args.col_offsets[left + col]),
                    b.both(row_mask, b.load(args.col_masks + (left + col) * b.lanes)),
                )
                for col in range(SPAN)
            ]
            for n, value in enumerate(_times_b(b, cells)):
                b.store(halfway + (row + n * SPAN) * b.lanes, value)
        with b.range(0, SPAN) as col:
            cells = [b.load(halfway + (col * SPAN + row) * b.lanes) for row in range(SPAN)]
            for n, value in enumerate(_times_b(b, cells)):
                b.store(target + (col + n * SPAN) * stride, value)

    def _multiply(self, b: Builder, args: Any, inputs: Pointer, weights: Pointer) -> Vectors:
        def add_channel(channel: Int, sums: Vectors) -> Vectors:
            own, under = (
                weights + channel * self.filters,
                inputs + channel * (self.squares * b.lanes),
            )
            b.prefetch(own + _WEIGHTS_AHEAD, 1)
            values = [b.load(under + n * b.lanes) for n in range(self.squares)]
            factors = [b.splat(own[f]) for f in range(self.filters)]
            terms = zip(product(factors, values), sums, strict=True)
            return [b.multiply_add(value, factor, total) for (factor, value), total in terms]

        zeros = [b.splat(0.0)] * (self.filters * self.squares)
        return b.unrolled(self.unroll, 0, args.channels, zeros, add_channel)

    @staticmethod
    def _transform_output(
        b: Builder, args: Any, sums: Pointer, corner: Pointer, channel: Int, halfway: Pointer
    ) -> None:
        """A square that overhangs the tile stores only its part within."""
        top, left = corner[0], corner[1]
        with b.range(0, SPAN) as col:
            cells = [b.load(sums + (col + row * SPAN) * b.lanes) for row in range(SPAN)]
            for n, value in enumerate(_times_a(b, cells)):
                b.store(halfway + (col + n * SPAN) * b.lanes, value)
        bias, last = b.splat(args.bias[channel]), args.cols - 1
        with b.range(0, (args.rows - top).at_most(SQUARE)) as row:
            cells = [b.load(halfway + (row * SPAN + col) * b.lanes) for col in range(SPAN)]
            line = channel * args.result_stride + (top + row) * args.result_pitch
            places = [line + (left + col).at_most(last) * b.lanes for col in range(SQUARE)]
            totals = finished(b, args, [b.add(x, bias) for x in _times_a(b, cells)], places)
            # From the right, so that the true last column overwrites those beyond it.
            for total, place in zip(totals[::-1], places[::-1], strict=True):
                b.store(args.result + place, total)


def _plus(b: Builder, total: Vector, times: float, value: Vector) -> Vector:
    return b.multiply_add(value, b.splat(times), total)


def _times_b(b: Builder, d: Vectors) -> Vectors:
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


def _times_a(b: Builder, m: Vectors) -> Vectors:
    ones, twos = b.add(m[1], m[2]), b.add(m[3], m[4])
    odd_ones, odd_twos = b.subtract(m[1], m[2]), b.subtract(m[3], m[4])
    return [
        b.add(b.add(m[0], ones), twos),
        _plus(b, odd_ones, 2.0, odd_twos),
        _plus(b, ones, 4.0, twos),
        b.add(_plus(b, odd_ones, 8.0, odd_twos), m[5]),
    ]


def winograd_steps(
    layer: Layer,
    weight: np.ndarray,
    bias: np.ndarray,
    source: Stored,
    result: Stored,
    residual: Stored | None,
    threads: int,
) -> list[Step]:
    """For the first slice of the batch."""
    schedule, (filters, channels) = layer.schedule, layer.weight[:2]
    assert schedule is not None
    kernel = Winograd(schedule.cols, schedule.filters, schedule.unroll)
    sides = [ceil_div(side, SQUARE) * SQUARE for side in layer.tile]
    corners = list(product(*(range(0, side, SQUARE) for side in sides)))
    corners += corners[-1:] * (-len(corners) % kernel.squares)
    runs, groups = len(corners) // kernel.squares, ceil_div(filters, kernel.filters)
    # Each run of filters transforms the input again, so there are only enough to even out the work.
    group_runs = 1 if runs >= 4 * threads else min(groups, threads // np.gcd(threads, runs))
    stacked = stack_filters(weight, kernel.filters).reshape(groups, kernel.filters, channels, 9)
    taps = stacked.transpose(0, 3, 2, 1).reshape(groups, 9, -1)
    arguments = WinogradArguments(
        source.place(),
        source.layout.channel_stride,
        *source.layout.lines(0, layer.windows[0], sides[0]),
        *source.layout.lines(1, layer.windows[1], sides[1]),
        **epilogue_arguments(layer, result, residual),
        bias=bias,
        weights=np.kron(_G, _G).astype(np.float32) @ taps,
        filters=filters,
        channels=channels,
        rows=layer.tile[0],
        cols=layer.tile[1],
        corners=np.array(corners, np.int32),
        group_splits=np.linspace(0, groups, group_runs + 1).round().astype(np.int32),
        group_runs=int(group_runs),
    )
    scratch = kernel.scratch_vectors(channels) * source.layout.grid.lanes
    return [Step(kernel, arguments, runs * int(group_runs), scratch)]
