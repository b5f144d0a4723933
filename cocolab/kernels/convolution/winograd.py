"""Winograd's 3x3 convolution, F(4x4, 3x3): 36 multiplications for 16 outputs rather than 144.

    for each few squares of 4x4 outputs:
        for each channel:  V = Bᵀ d B        <- d is the 6x6 input under a square
        for each group of filters:
            for each of the 36 places:  M = the sum over channels of U * V
            outputs = Aᵀ M A

U = G g Gᵀ is made from the weights g beforehand, and has no zeros even where g has.

A stride of 2 is undone first: even and odd rows and columns make four channels of each one. That
turns the 7x7 stem of a ResNet into a 4x4 convolution, and F(4x4, 4x4) has 49 places.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import Builder, Int, Pointer, Vectors
from cocolab.kernels.convolution.direct_method import BROADCAST
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Problem, Work
from cocolab.kernels.convolution.winograd_transforms import (
    SQUARE,
    transform_input,
    transform_output,
    weight_transform,
)
from cocolab.kernels.epilogue import epilogue_arguments, finished
from cocolab.kernels.kernel import (
    BUSY_SUMS,
    MOST_SUMS,
    Floats,
    Int32s,
    Int64s,
    Kernel,
    Place,
    Step,
    ceil_div,
)
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.storage.rows import stack_filters

_WINDOWS = [Window(taps=3), *(Window(taps=taps, stride=2) for taps in range(5, 9))]
_WEIGHTS_AHEAD, _UNROLL = 512, 4  # floats, and channels
# The cost of each product; each place of a channel or a filter; and each weight from memory.
_PRODUCT, _TRANSFORM, _FETCH = 1.2, 11, 1.0


class WinogradArguments(NamedTuple):
    source: Place
    phases: Int64s  # for each channel: where its plane starts, and its first row and column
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
    taps: int  # along each axis, once the stride is undone
    stride: int

    @classmethod
    def for_layer(cls, layer: Layer, schedule: Schedule) -> "Winograd":
        window = layer.windows[0]
        taps = ceil_div(window.taps, window.stride)
        return cls(schedule.cols, schedule.filters, schedule.unroll, taps, window.stride)

    @property
    def span(self) -> int:
        return SQUARE + self.taps - 1

    @property
    def places(self) -> int:
        return self.span**2

    def scratch_vectors(self, channels: int) -> int:
        return self.places * (3 + self.squares * (self.filters + channels))

    def emit(self, b: Builder, args: Any) -> None:
        corners = args.corners + b.chunk // args.group_runs * (2 * self.squares)
        run = b.chunk % args.group_runs
        halfway, sums = b.scratch, b.scratch + self.places * b.lanes
        inputs = sums + self.places * self.squares * self.filters * b.lanes
        # The two spare vectors keep the places from sharing one set of the cache.
        place_stride = (args.channels * self.squares + 2) * b.lanes
        with b.range(0, args.channels) as channel, b.range(0, self.squares) as square:
            target = inputs + (channel * self.squares + square) * b.lanes
            phase, corner = args.phases + 3 * channel, corners + 2 * square
            self._read_square(b, args, phase, corner, halfway, target, place_stride)
        with b.range(args.group_splits[run], args.group_splits[run + 1]) as group:
            with b.range(0, self.places) as place:
                self._prefetch_result(b, args, corners, group, place)
                weights = (
                    args.weights + (group * self.places + place) * args.channels * self.filters
                )
                totals = self._multiply(b, args, inputs + place * place_stride, weights)
                for n, total in enumerate(totals):
                    b.store(sums + (place + n * self.places) * b.lanes, total)
            first = group * self.filters
            with (
                b.range(0, (args.filters - first).at_most(self.filters)) as f,
                b.range(0, self.squares) as square,
            ):
                own = sums + (f * self.squares + square) * (self.places * b.lanes)
                self._write_square(b, args, own, corners + 2 * square, first + f, halfway)

    def _prefetch_result(
        self, b: Builder, args: Any, corners: Pointer, group: Int, place: Int
    ) -> None:
        """With each place, one row of the squares that the group is about to write."""
        with b.when(place < SQUARE * self.filters):
            line = (group * self.filters + place // SQUARE) * args.result_stride
            for square in range(self.squares):
                row, left = corners[2 * square] + place % SQUARE, corners[2 * square + 1]
                start = args.result + (line + row * args.result_pitch + left * b.lanes)
                b.prefetch(start, SQUARE * b.lanes, write=True)

    def _read_square(
        self,
        b: Builder,
        args: Any,
        phase: Pointer,
        corner: Pointer,
        halfway: Pointer,
        target: Pointer,
        stride: Int,
    ) -> None:
        span = self.span
        top, left = (corner[axis] * self.stride + phase[1 + axis] for axis in range(2))
        plane, cols = args.source + phase[0], [left + n * self.stride for n in range(span)]
        with b.range(0, span) as row:
            line = plane + args.row_offsets[top + row * self.stride]
            row_mask = b.load(args.row_masks + (top + row * self.stride) * b.lanes)
            cells = [
                b.keep(
                    b.load(line + args.col_offsets[col]),
                    b.both(row_mask, b.load(args.col_masks + col * b.lanes)),
                )
                for col in cols
            ]
            for n, value in enumerate(transform_input(b, cells)):
                b.store(halfway + (row + n * span) * b.lanes, value)
        with b.range(0, span) as col:
            cells = [b.load(halfway + (col * span + row) * b.lanes) for row in range(span)]
            for n, value in enumerate(transform_input(b, cells)):
                b.store(target + (col + n * span) * stride, value)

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

    def _write_square(
        self, b: Builder, args: Any, sums: Pointer, corner: Pointer, channel: Int, halfway: Pointer
    ) -> None:
        """A square that overhangs the tile stores only its part within."""
        top, left, span = corner[0], corner[1], self.span
        with b.range(0, span) as col:
            cells = [b.load(sums + (col + row * span) * b.lanes) for row in range(span)]
            for n, value in enumerate(transform_output(b, cells)):
                b.store(halfway + (col + n * span) * b.lanes, value)
        bias, last = b.splat(args.bias[channel]), args.cols - 1
        with b.range(0, (args.rows - top).at_most(SQUARE)) as row:
            cells = [b.load(halfway + (row * span + col) * b.lanes) for col in range(span)]
            line = channel * args.result_stride + (top + row) * args.result_pitch
            places = [line + (left + col).at_most(last) * b.lanes for col in range(SQUARE)]
            totals = finished(b, args, [b.add(x, bias) for x in transform_output(b, cells)], places)
            # From the right, so that the true last column overwrites those beyond it.
            for total, place in zip(totals[::-1], places[::-1], strict=True):
                b.store(args.result + place, total)


class WinogradMethod(Method):
    """Its schedule's `cols` counts squares of outputs."""

    name, generator = "winograd", Winograd
    is_substitute = mixes_pixels = ignores_format = True
    share_of_dense = 0.4  # a quarter of the products, and the transforms

    def suits(self, layer: Layer) -> bool:
        down, across = (window.unpadded for window in layer.windows)
        return down == across and down in _WINDOWS and layer.groups == 1

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        for squares in range(1, min(_squares(layer), 4) + 1):
            filters = min(target.registers - 1 - squares, MOST_SUMS) // squares
            if squares <= filters:
                yield Schedule(1, squares, min(filters, 12), layer.weight[1], 1, method=self.name)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        kernel, runs = Winograd.for_layer(layer, schedule), ceil_div(_squares(layer), schedule.cols)
        filters, channels = layer.weight[0], layer.weight[1] * kernel.stride**2
        weights = kernel.places * channels * ceil_div(filters, schedule.filters) * schedule.filters
        products = weights * max(_PRODUCT * schedule.cols, 2 * BROADCAST + _FETCH)
        transforms = _TRANSFORM * kernel.places * schedule.cols * (channels + filters)
        return runs * (products + transforms) + _FETCH * weights

    def schedule(self, problem: Problem) -> Schedule:
        best = super().schedule(problem)
        # With more sums a turn is long enough as it is, and unrolling would spill some.
        is_short = best.cols * best.filters <= 2 * BUSY_SUMS
        return replace(best, unroll=_UNROLL if is_short else 1)

    def tiled(self, layer: Layer) -> None:
        return None

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        """The products alone. Each transformed input serves a group of filters."""
        squares = ceil_div(_squares(layer), schedule.cols) * schedule.cols
        groups = ceil_div(layer.weight[0], schedule.filters)
        kernel = Winograd.for_layer(layer, schedule)
        loads = kernel.places * squares * layer.weight[1] * kernel.stride**2 * groups
        return Work(loads, loads * schedule.filters)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        weight, (bias, source, result, residual, threads) = storage.to_dense(), operands
        assert layer.schedule is not None
        kernel = Winograd.for_layer(layer, layer.schedule)
        phases = np.array(list(np.ndindex(weight.shape[1], kernel.stride, kernel.stride)), np.int64)
        phases[:, 0] *= source.layout.channel_stride
        filters, channels, reach = len(weight), len(phases), kernel.taps * kernel.stride
        windows = [replace(window, taps=reach) for window in layer.windows]
        sides = [ceil_div(side, SQUARE) * SQUARE for side in layer.tile]
        corners = list(product(*(range(0, side, SQUARE) for side in sides)))
        corners += corners[-1:] * (-len(corners) % kernel.squares)
        runs, groups = len(corners) // kernel.squares, ceil_div(filters, kernel.filters)
        # Each run of filters transforms the input again, so there are just enough to share out.
        group_runs = 1 if runs >= 4 * threads else min(groups, threads // np.gcd(threads, runs))
        arguments = WinogradArguments(
            source.place(),
            phases,
            *source.layout.lines(0, windows[0], sides[0]),
            *source.layout.lines(1, windows[1], sides[1]),
            **epilogue_arguments(layer.clamp, result, residual),
            bias=bias,
            weights=_transformed(weight, kernel),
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


def _squares(layer: Layer) -> int:
    return math.prod(ceil_div(side, SQUARE) for side in layer.tile)


def _transformed(weight: np.ndarray, kernel: Winograd) -> np.ndarray:
    """U, as [group, place, channel, filter]."""
    taps, stride = kernel.taps, kernel.stride
    padded = np.pad(weight, [(0, 0)] * 2 + [(0, -weight.shape[2] % stride)] * 2)
    stacked = stack_filters(padded, kernel.filters)
    split = stacked.reshape(*stacked.shape[:2], -1, taps, stride, taps, stride)
    by_tap = split.transpose(0, 3, 5, 2, 4, 6, 1).reshape(len(stacked), taps * taps, -1)
    along_one_axis = weight_transform(taps)
    return np.kron(along_one_axis, along_one_axis).astype(np.float32) @ by_tap
