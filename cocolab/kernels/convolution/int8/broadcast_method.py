"""The int8 method whose lanes hold filters: its register tiles, its costs and its tables.

In a schedule, `rows` counts vectors of filters, and `cols` pixels, which need not be neighbours.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.codes import Coding, rounded_weight
from cocolab.kernels.convolution.int8.broadcast import Broadcast, BroadcastArguments
from cocolab.kernels.convolution.int8.broadcast_route import borders_of, route_for
from cocolab.kernels.convolution.int8.channels import by_channels
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Problem, Work
from cocolab.kernels.kernel import BUSY_SUMS, LINE_FLOATS, MOST_SUMS, Step, ceil_div, share_table
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.rows import stack_filters

_MOST_PIXELS = 2048  # a larger picture leaves few lanes idle, and the tables grow with it
_VECTORS = (2, 3, 4)  # of filters in a register tile
_MOST_IN_A_TILE = 8  # pixels, each of whose offsets takes a register
_FEWEST_VECTORS, _BAND_VECTORS = 6, 16  # of the result, whose sums wait in the scratch together

# Costs: of a load and of starting a tap; of a vector of the input, and of one of the result.
_LOAD, _VISIT, _TRANSPOSE, _FINISH, _SEPARATE_POOL = 0.3, 30, 12, 13, 12
_CONVERSION = 3  # of a word, from one layout to another
_FITTED = 0.92  # the measured time over the cost


class BroadcastMethod(Method):
    """It multiplies every weight, but only by the pixels that there are."""

    name, generator = "broadcast", Broadcast
    is_int8 = reads_any_layout = True

    def suits(self, layer: Layer) -> bool:
        pixels = math.prod(map(Window.positions, layer.windows, layer.input[2:]))
        return layer.groups == 1 and pixels <= _MOST_PIXELS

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
        for border, pixels in borders_of(layer.windows, layer.input[2:]).items():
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
        kernel, borders = self.kernel(layer, schedule), borders_of(layer.windows, layer.input[2:])
        words = sum(len(border) * pixels for border, pixels in borders.items()) * layer.weight[1]
        loads = words * ceil_div(layer.weight[0], schedule.filters)
        return Work(loads, loads * kernel.vectors)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        schedule, (bias, source, result, residual, threads, _) = layer.schedule, operands
        assert schedule is not None
        kernel = replace(self.kernel(layer, schedule), epilogue=operands.epilogue(layer))
        coding, filters = layer.coding, layer.weight[0]
        weights, tap_sums, scales = _packed(storage, coding, schedule.filters)
        groups, taps, planes = weights.shape[:3]
        borders = borders_of(layer.windows, layer.input[2:])
        sums = np.stack([tap_sums[:, list(border)].sum(axis=1) for border in borders], axis=1)
        reads, writes = source.layout.with_channels(1), result.layout.with_channels(1)
        bands, lanes = _band_count(layer, groups, threads), writes.grid.lanes
        route = route_for(layer.windows, reads, writes, bands, kernel.pixels)
        bands, spare = len(route.bands) - 1, (0, -filters % schedule.filters)
        pitch = (ceil_div(planes, LINE_FLOATS) | 1) * LINE_FLOATS  # odd, to use all of the cache
        rows = int(np.diff(route.bands[:, 0]).max()) * lanes * pitch
        arguments = BroadcastArguments(
            source.place(),
            source.layout.channel_stride,
            **operands.epilogue_arguments(layer) | route._asdict(),
            bias=np.pad(bias, spare),
            scales=np.pad(scales * np.float32(coding.levels.scale), spare),
            starts=((coding.dot.offset - coding.levels.zero_point) * sums).astype(np.int32),
            weights=weights,
            filters=filters,
            planes=planes,
            taps=taps,
            borders=len(borders),
            pitch=pitch,
            rows_floats=rows,
            pace=ceil_div(taps * schedule.filters * bands, max(1, len(route.visits))),
            work=np.array(share_table(bands, groups, threads), np.int32),
        )
        scratch = rows + int(route.lane_pixels.max() + 1) * schedule.filters
        in_place = residual is not None and kernel.epilogue.can_overwrite_residual
        return [Step(kernel, arguments, len(arguments.work), scratch, in_place)]


def _band_count(layer: Layer, groups: int, threads: int) -> int:
    """Threads share the filters, unless those are too few, or each can keep to its own pixels."""
    vectors = math.prod(layer.tile)
    has_own_pixels = layer.is_flat and vectors >= _FEWEST_VECTORS * threads
    if vectors > _BAND_VECTORS or has_own_pixels or (groups < 4 * threads and groups % threads):
        return ceil_div(vectors, _BAND_VECTORS * threads) * threads
    return 1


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
