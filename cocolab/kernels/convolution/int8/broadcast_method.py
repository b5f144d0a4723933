"""The int8 method whose lanes hold filters: its register tiles, its costs and its tables.

In a schedule, `rows` counts vectors of filters, and `cols` pixels, which need not be neighbours.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from cocolab.graph.node import Shape
from cocolab.graph.windows import Window
from cocolab.kernels.codes import Coding, rounded_weight
from cocolab.kernels.convolution.int8.broadcast import Broadcast, BroadcastArguments
from cocolab.kernels.convolution.int8.channels import by_channels
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Problem, Work
from cocolab.kernels.epilogue import Epilogue, epilogue_arguments
from cocolab.kernels.kernel import BUSY_SUMS, MOST_SUMS, Step, ceil_div
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.transpose import TO_ROWS, transpose_step
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.rows import stack_filters

_MOST_PIXELS = 2048  # a larger picture leaves few lanes idle, and the tables grow with it
_VECTORS = (2, 3, 4)  # of filters in a register tile
_MOST_IN_A_TILE = 8  # pixels, each of whose offsets takes a register
_BAND_VECTORS = 16  # of the result, whose sums wait in the scratch memory together

# Costs: of a load and of starting a tap; of a vector of the input, and of one of the result.
_LOAD, _VISIT, _TRANSPOSE, _FINISH, _SEPARATE_POOL = 0.3, 30, 12, 13, 12
_CONVERSION = 3  # of a word, from one layout to another
_FITTED = 0.92  # the measured time over the cost

Border = tuple[int, ...]  # the taps of an output's window that fall inside the picture


class Route(NamedTuple):
    """The order in which the kernel takes the pixels. A tile's pixels have the same border."""

    bands: np.ndarray  # the first tile and the first vector of each
    tiles: np.ndarray  # how many pixels, their border, the first of them, and the first visit
    visits: np.ndarray  # for each tap of each tile: the tap, and the pixel that each reads
    places: np.ndarray  # of each vector of the result, in its plane
    lane_pixels: np.ndarray  # [vector, lane], counted from the band's first pixel


class BroadcastMethod(Method):
    """It multiplies every weight, but only by the pixels that there are."""

    name, generator = "broadcast", Broadcast
    is_int8 = reads_any_layout = True

    def suits(self, layer: Layer) -> bool:
        return layer.groups == 1 and _pixels(layer) <= _MOST_PIXELS

    def is_native(self, layer: Layer) -> bool:
        return layer.is_dense

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        samples, planes = layer.input[0], ceil_div(layer.weight[1], target.dot.width)
        if samples == target.lanes or planes < target.lanes:  # no idle lane; too few to transpose
            return
        spare = 1 + (not target.dot.is_one_instruction)  # for a word, and for a product on its way
        for vectors in _VECTORS:
            most = min(target.registers - vectors - spare, MOST_SUMS) // vectors
            pixels, filters = min(most, _MOST_IN_A_TILE), vectors * target.lanes
            yield Schedule(vectors, pixels, filters, layer.weight[1], 1, method=self.name)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        kernel = self.kernel(layer, schedule)
        planes, group = ceil_div(layer.weight[1], kernel.dot.width), 0.0
        for border, pixels in _borders(layer.windows, layer.input[2:]).items():
            tiles = ceil_div(pixels, kernel.pixels)
            sums, loads = kernel.vectors * pixels / tiles, kernel.vectors + pixels / tiles
            plane = max(sums, BUSY_SUMS) + _LOAD * loads
            group += tiles * len(border) * (planes * plane + _VISIT)
        finish = (_FINISH + _SEPARATE_POOL * layer.pool) * layer.weight[0] * math.prod(layer.tile)
        rows = _TRANSPOSE * planes * math.prod(layer.input[2:]) * kernel.vectors / schedule.filters
        return rows + group * ceil_div(layer.weight[0], schedule.filters) + finish

    def time(self, problem: Problem) -> float:
        """Less that of the conversion that other methods would need."""
        words = math.prod(problem.layer.input[1:]) / problem.target.dot.width
        return _FITTED * super().time(problem) - _CONVERSION * words * problem.is_in_other_tiles

    def tiled(self, layer: Layer) -> None:
        return None

    def writes_codes(self, layer: Layer, width: int) -> bool:
        return True

    def kernel(self, layer: Layer, schedule: Schedule) -> Broadcast:
        assert layer.dot is not None
        return Broadcast(layer.dot, pixels=schedule.cols, vectors=schedule.rows)

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        kernel, borders = self.kernel(layer, schedule), _borders(layer.windows, layer.input[2:])
        words = sum(len(border) * pixels for border, pixels in borders.items()) * layer.weight[1]
        loads = words * ceil_div(layer.weight[0], schedule.filters)
        return Work(loads, loads * kernel.vectors)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        schedule, (bias, source, result, residual, threads) = layer.schedule, operands
        assert schedule is not None
        kernel = replace(
            self.kernel(layer, schedule), epilogue=Epilogue.for_tensors(result, residual)
        )
        coding, filters = layer.coding, layer.weight[0]
        weights, tap_sums, scales = _packed(storage, coding, schedule.filters)
        groups, taps, planes = weights.shape[:3]
        borders = list(_borders(layer.windows, layer.input[2:]))
        sums = np.stack([tap_sums[:, list(border)].sum(axis=1) for border in borders], axis=1)
        parts = 1 if groups >= 4 * threads else threads // math.gcd(threads, groups)
        writes = result.layout.with_channels(1)
        route = _route(layer.windows, layer.input[2:], writes, kernel.pixels, parts)
        sample = Stored(source.buffer, replace(source.layout, shape=(1, planes, *layer.input[2:])))
        rows = Stored.new(Layout.plain((1, *layer.input[2:], planes)))
        bands, spare = len(route.bands) - 1, (0, -filters % schedule.filters)
        arguments = BroadcastArguments(
            rows.place(),
            **epilogue_arguments(layer.clamp, result, residual) | route._asdict(),
            bias=np.pad(bias, spare),
            scales=np.pad(scales * np.float32(coding.levels.scale), spare),
            starts=((coding.dot.offset - coding.levels.zero_point) * sums).astype(np.int32),
            weights=weights,
            filters=filters,
            planes=planes,
            taps=taps,
            borders=len(borders),
            pace=ceil_div(taps * schedule.filters, max(1, len(route.visits))),
            band_count=bands,
        )
        scratch = int(route.lane_pixels.max() + 1) * schedule.filters
        in_place = residual is not None and kernel.epilogue.can_overwrite_residual
        return [
            transpose_step(sample, rows, threads, TO_ROWS),
            Step(kernel, arguments, groups * bands, scratch, in_place),
        ]


def _pixels(layer: Layer) -> int:
    return math.prod(map(Window.positions, layer.windows, layer.input[2:]))


def _lines(window: Window, side: int) -> list[dict[int, int]]:
    """For each output along an axis, the line of the picture that each tap reads, if any."""
    firsts = (output * window.stride - window.before for output in range(window.positions(side)))
    every = ({tap: first + tap * window.dilation for tap in range(window.taps)} for first in firsts)
    return [{tap: line for tap, line in own.items() if 0 <= line < side} for own in every]


@lru_cache(maxsize=256)
def _borders(windows: tuple[Window, Window], sides: Shape) -> Counter[Border]:
    """How many outputs have each border."""
    down, across = map(_lines, windows, sides)
    return Counter(_border(rows, cols, windows[1]) for rows, cols in product(down, across))


def _border(rows: dict[int, int], cols: dict[int, int], across: Window) -> Border:
    return tuple(row * across.taps + col for row, col in product(rows, cols))


@lru_cache(maxsize=64)
def _route(
    windows: tuple[Window, Window], sides: Shape, writes: Layout, most: int, parts: int
) -> Route:
    """Cut the result's vectors into a multiple of `parts` bands, and those into register tiles."""
    lanes, borders = writes.grid.lanes, list(_borders(windows, sides))
    down, across = map(_lines, windows, sides)
    written = np.add.outer(*writes.offsets()[1:]).ravel()
    border_of = np.array(
        [borders.index(_border(*own, windows[1])) for own in product(down, across)]
    )
    read = [
        [row * sides[1] + col for row, col in product(rows.values(), cols.values())]
        for rows, cols in product(down, across)
    ]
    places, vector_of = np.unique(written // lanes * lanes, return_inverse=True)
    count = min(len(places), ceil_div(len(places), _BAND_VECTORS * parts) * parts)
    lane_pixels = np.zeros((len(places), lanes), np.int32)  # an idle lane repeats the first pixel
    bands, tiles, visits = [(0, 0)], [], []
    for vectors in np.array_split(np.arange(len(places)), count):
        (pixels,) = np.nonzero(np.isin(vector_of, vectors))
        pixels = pixels[np.argsort(border_of[pixels], kind="stable")]
        lane_pixels[vector_of[pixels], written[pixels] % lanes] = np.arange(len(pixels))
        first = 0
        for border in np.unique(border_of[pixels]):
            alike = pixels[border_of[pixels] == border]
            for own in np.array_split(alike, ceil_div(len(alike), most)):
                tiles.append((len(own), border, first, len(visits)))
                visits += zip(
                    borders[border], *(read[n] for n in np.resize(own, most)), strict=True
                )
                first += len(own)
        bands.append((len(tiles), vectors[-1] + 1))
    tiles.append((0, 0, 0, len(visits)))
    return Route(*(np.array(x, np.int32) for x in (bands, tiles, visits, places, lane_pixels)))


@once_for_each_weight
def _packed(storage: Storage, coding: Coding, filters: int) -> tuple[np.ndarray, ...]:
    """The words `[group, tap, plane, filter]`, their sums over the planes, and the scales."""
    codes, scales = rounded_weight(storage, coding.levels.gains)
    codes, dot = codes.reshape(*codes.shape[:2], -1), coding.dot
    slots = by_channels(codes, dot.width).astype(f"int{dot.slot_bits}", order="C")
    words = stack_filters(slots.view(np.int32), filters)
    words = words.reshape(*words.shape[:2], *slots.shape[1:3]).transpose(0, 3, 2, 1)
    sums = stack_filters(codes.sum(axis=1, dtype=np.int32), filters).transpose(0, 2, 1)
    return np.ascontiguousarray(words).view(np.float32), sums, scales
