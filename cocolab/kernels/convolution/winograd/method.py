"""Winograd's methods: their schedules, their costs and their steps.

In a schedule, `rows` is the side of a square of outputs, and `cols` counts vectors of squares.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.convolution.direct_method import equal_parts
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Options, Problem, Work
from cocolab.kernels.convolution.winograd.kernel import COLUMN_FLOATS, Winograd, WinogradArguments
from cocolab.kernels.convolution.winograd.packing import PackedPlaces, pack
from cocolab.kernels.convolution.winograd.transforms import weight_transform
from cocolab.kernels.epilogue import Epilogue
from cocolab.kernels.kernel import BUSY_SUMS, MOST_SUMS, Step, ceil_div, rows_to_cut, share_table
from cocolab.kernels.layout import Layout
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight

_THREE_TAPS = Window(taps=3)
_STEMS = [Window(taps=taps, stride=2) for taps in range(5, 9)]
_MOST_SQUARES, _MOST_FILTERS = 7, 16  # in a register tile
_WHOLE_PLANES = 4  # so many filters fill whole words of codes, on any target
_NEAR_BYTES, _BLOCK_BYTES = 32 * 1024, 600 * 1024  # for a block of V, and for M
_FILTER_BLOCKS = (1, 2, 4, 8, 16)

# Costs: of each place of a channel and of a filter, and of starting a run.
_INPUT, _OUTPUT, _RUN = 8, 10, 60
# In an entry: of a load that feeds one product, of a float of weights, and of each instruction.
_LONE_LOAD, _WEIGHT, _TURN = 1.35, 0.3, 0.1
_FETCH, _FETCH_AGAIN = 0.9, 0.3  # a float of weights: from memory, and then from the last cache
_CROWDING = 0.03  # what each square adds to the transforms' cost, by filling the caches
_FITTED = 0.86  # the measured time over the cost


class WinogradMethod(Method):
    """It multiplies every weight of U, in float32."""

    name = shown_as = "winograd"
    generator: ClassVar[type[Winograd]] = Winograd
    is_substitute = mixes_pixels = takes_transformed = True
    share_of_dense = 0.4  # a quarter of the products, and the transforms
    skips_zeros: ClassVar[bool] = False

    def suits(self, layer: Layer) -> bool:
        return layer.groups == 1 and bool(self.sides(layer))

    def is_native(self, layer: Layer) -> bool:
        return bool(layer.square)

    def sides(self, layer: Layer) -> list[int]:
        """The sides of the squares that it can cut the outputs into."""
        down, across = (window.unpadded for window in layer.windows)
        if down == across == _THREE_TAPS:
            return [layer.square] if layer.square else [4, 2]
        return [4] if down == across and down in _STEMS else []

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        pool = layer.pool and not any(side % 2 for side in layer.tile)
        for side in self.sides(layer):
            for squares in range(1, min(_squares(layer, side), _MOST_SQUARES) + 1):
                for filters in self._filters(layer, target, squares):
                    channels = self._channels(layer, layer.weight[1])
                    yield Schedule(side, squares, filters, channels, 1, pool=pool, method=self.name)

    def _filters(self, layer: Layer, target: Target, squares: int) -> list[int]:
        most = min(target.registers - self._spare_registers(target) - squares, MOST_SUMS) // squares
        return [n for n in (2, 3, 4, 5, 6, 8, 12, _MOST_FILTERS) if n <= most]

    def _spare_registers(self, target: Target) -> int:
        return 1

    def _channels(self, layer: Layer, channels: int) -> int:
        """How many channels V has."""
        return channels * layer.windows[0].stride ** 2

    def cost(self, layer: Layer, schedule: Schedule, threads: int = 1) -> float:
        kernel, channels = self.kernel(layer, schedule), self._channels(layer, layer.weight[1])
        passes = ceil_div(_squares(layer, kernel.side), kernel.squares)
        groups, sums = ceil_div(layer.weight[0], kernel.filters), kernel.filters * kernel.squares
        entries = kernel.places * groups * channels * self._density(layer)
        loads = kernel.rows * kernel.squares * _LONE_LOAD + kernel.entry_floats * _WEIGHT
        entry = max(sums, loads, BUSY_SUMS) + _TURN * (kernel.filters + kernel.squares + 5)
        runs = kernel.places * groups * ceil_div(channels, schedule.channels) * (_RUN + 2 * sums)
        products, floats = entries * entry + runs, entries * kernel.entry_floats
        first, later = (_overlapped(products, floats * fetch) for fetch in (_FETCH, _FETCH_AGAIN))
        left, parts = rows_to_cut(passes, threads)  # each part transforms the input again
        transforms = (
            _INPUT * channels * (1 + left * (parts - 1) / passes) + _OUTPUT * layer.weight[0]
        )
        transforms *= passes * kernel.places * kernel.squares * (1 + _CROWDING * kernel.squares)
        idle = 1 if left else ceil_div(passes, threads) * threads / passes
        return (first + (passes - 1) * later + transforms) * idle

    def time(self, problem: Problem) -> float:
        """A rough time on one thread, since the choice of a method shows in the last bits."""
        return _FITTED * self.cost(problem.layer, super().schedule(problem))

    def _density(self, layer: Layer) -> float:
        """The share of its possible entries that a layer has."""
        return 1

    def schedule(self, problem: Problem) -> Schedule:
        layer, target, side = problem.layer, problem.target, super().schedule(problem).rows
        tiles = (tile for tile in self.tiles(layer, target) if tile.rows == side)
        best = min(tiles, key=lambda tile: self.cost(layer, tile, problem.threads))
        # A dense layer's filters are cut into blocks, whose M stays in the second cache.
        m_bytes = 4 * target.lanes * self.kernel(layer, best).place_vectors(layer.weight[0])
        wanted = 1 if self.skips_zeros else m_bytes * (side + 2) ** 2 / _BLOCK_BYTES
        blocks = next((n for n in _FILTER_BLOCKS if n >= wanted), _FILTER_BLOCKS[-1])
        is_short = best.cols * best.filters < 2 * BUSY_SUMS
        return replace(best, filter_blocks=blocks, unroll=1 + is_short)

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        most = ceil_div(problem.layer.weight[0], tile.filters)
        return {
            "pool": sorted({False, tile.pool}),
            "unroll": (1, 2, 4),
            "filter_blocks": [blocks for blocks in _FILTER_BLOCKS if blocks <= most],
        }

    def tiled(self, layer: Layer) -> None:
        return None

    def writes_codes(self, layer: Layer, width: int) -> bool:
        return True

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        """What the products do, without the transforms. A load serves a row's filters."""
        squares = ceil_div(_squares(layer, schedule.rows), schedule.cols) * schedule.cols
        kernel = self.kernel(layer, schedule)
        groups = ceil_div(layer.weight[0], schedule.filters)
        weights = kernel.places * self._channels(layer, layer.weight[1]) * groups * kernel.filters
        products = squares * (layer.kept if self.skips_zeros else weights)
        return Work(products / kernel.height, products)

    def kernel(self, layer: Layer, schedule: Schedule, **more: Any) -> Winograd:
        window = layer.windows[0]
        height = layer.entry_filters if self.skips_zeros else schedule.filters
        return self.generator(
            side=schedule.rows,
            squares=schedule.cols,
            rows=schedule.filters // height,
            height=height,
            dense=not self.skips_zeros,
            unroll=schedule.unroll,
            taps=ceil_div(window.taps, window.stride),
            stride=window.stride,
            pool=schedule.pool,
            **more,
        )

    def transformed(self, layer: Layer, storage: Storage, side: int) -> tuple[np.ndarray, dict]:
        """U as `[filter, channel, place]`, and the arguments that go with it."""
        weight, stride = storage.to_dense(), layer.windows[0].stride
        if layer.square:
            return weight.reshape(*weight.shape[:2], -1), {}
        padded = np.pad(weight, [(0, 0)] * 2 + [(0, -weight.shape[2] % stride)] * 2)
        taps = padded.shape[2] // stride
        split = padded.reshape(len(weight), -1, taps, stride, taps, stride)
        by_phase = split.transpose(0, 1, 3, 5, 2, 4).reshape(len(weight), -1, taps * taps)
        along = weight_transform(side, taps)
        return by_phase @ np.kron(along, along).T.astype(np.float32), {}

    def phases(self, layer: Layer, source: Layout) -> np.ndarray:
        """See `WinogradArguments.phases`."""
        stride = layer.windows[0].stride
        phases = np.array(list(np.ndindex(source.shape[1], stride, stride)), np.int64)
        return phases * (source.channel_stride, 1, 1)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        schedule, (bias, source, result, residual, threads, _) = layer.schedule, operands
        assert schedule is not None
        kernel = self.kernel(layer, schedule, epilogue=operands.epilogue(layer))
        lanes, side, filters = source.layout.grid.lanes, kernel.side, layer.weight[0]
        sides = [ceil_div(length, side) * side for length in layer.tile]
        corners = np.array(list(product(*(range(0, length, side) for length in sides))), np.int32)
        block_filters, work = _share_out(len(corners), filters, schedule, threads)
        alike = replace(layer, name="", input=(), tile=(0, 0), schedule=None)
        packed, scaling = _packed(
            storage,
            self,
            alike,
            replace(kernel, pool=False, epilogue=Epilogue()),
            block_filters,
            schedule.channels,
            lanes,
        )
        windows = [replace(window, taps=kernel.taps * kernel.stride) for window in layer.windows]
        phases, groups = self.phases(layer, source.layout), ceil_div(block_filters, kernel.filters)
        phases = np.pad(phases, ((0, -len(phases) % schedule.channels), (0, 0)), "edge")
        arguments = WinogradArguments(
            source.place(),
            source.layout.channel_stride,
            phases,
            *source.layout.lines(0, windows[0], sides[0]),
            *source.layout.lines(1, windows[1], sides[1]),
            **operands.epilogue_arguments(layer) | packed._asdict() | scaling,
            bias=np.pad(bias, (0, -filters % _WHOLE_PLANES)),
            filters=filters,
            block_filters=block_filters,
            groups=groups,
            channels=len(phases),
            block_channels=schedule.channels,
            channel_blocks=ceil_div(len(phases), schedule.channels),
            rows=result.layout.tile[0],
            cols=result.layout.tile[1],
            corners=corners,
            work=work,
        )
        scratch = kernel.scratch_vectors(len(phases), groups) * lanes
        in_place = residual is not None and kernel.epilogue.can_overwrite_residual
        return [Step(kernel, arguments, len(work), scratch, in_place)]


class SparseWinogradMethod(WinogradMethod):
    """It skips the zeros of a layer that was pruned in the Winograd domain."""

    name = shown_as = "sparse_winograd"
    is_substitute, skips_zeros = False, True
    share_of_dense = 0.15  # the transforms
    share_of_weight = _LONE_LOAD / 16  # a product serves a square of outputs

    def suits(self, layer: Layer) -> bool:
        return bool(layer.square) and not layer.is_dense

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        for tile in super().tiles(layer, target):
            near = _NEAR_BYTES // (4 * target.lanes * tile.cols)
            yield replace(tile, channels=equal_parts(tile.channels, near)[-1])

    def _filters(self, layer: Layer, target: Target, squares: int) -> list[int]:
        height, room = layer.entry_filters, target.registers - self._spare_registers(target)
        most = min(room - min(squares, height), MOST_SUMS) // squares
        return [n for n in (1, 2, 4, 8, 16) if n % height == 0 and n <= most and n // height <= 8]

    def _density(self, layer: Layer) -> float:
        return layer.kept / math.prod(layer.weight)

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        reach = 2**16 * COLUMN_FLOATS // (tile.cols * problem.target.lanes)
        channels = equal_parts(self._channels(problem.layer, problem.layer.weight[1]), reach)
        return {**super().options(problem, tile, chosen), "channels": channels}


def _overlapped(arithmetic: float, memory: float) -> float:
    return max(arithmetic, memory) + min(arithmetic, memory) / 4


def _squares(layer: Layer, side: int) -> int:
    return math.prod(ceil_div(length, side) for length in layer.tile)


def _share_out(
    squares: int, filters: int, schedule: Schedule, threads: int
) -> tuple[int, np.ndarray]:
    """The size of a block of filters, and each chunk's squares and blocks."""
    runs = ceil_div(squares, schedule.cols)
    _, parts = rows_to_cut(runs, threads)
    wanted = ceil_div(schedule.filter_blocks, parts) * parts
    size = min(ceil_div(filters, wanted * _WHOLE_PLANES) * _WHOLE_PLANES, 2**15)
    work = [
        (run * schedule.cols, min((run + 1) * schedule.cols, squares), *blocks)
        for run, *blocks in share_table(runs, ceil_div(filters, size), threads)
    ]
    return size, np.array(work, np.int32)


@once_for_each_weight
def _packed(
    storage: Storage, method: WinogradMethod, layer: Layer, kernel: Winograd, *blocks: int
) -> tuple[PackedPlaces, dict[str, Any]]:
    u, scaling = method.transformed(layer, storage, kernel.side)
    return pack(u, kernel, *blocks), scaling
