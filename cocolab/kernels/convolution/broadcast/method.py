"""The method whose lanes hold filters: its register tiles, its costs and its tables.

In a schedule, `rows` counts vectors of filters, and `cols` pixels, which need not be neighbours.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.convolution.broadcast.kernel import Broadcast, BroadcastArguments
from cocolab.kernels.convolution.broadcast.route import borders_of, route_for
from cocolab.kernels.convolution.direct_steps import LONG_FILTER
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Problem, Work
from cocolab.kernels.kernel import BUSY_SUMS, LINE_FLOATS, MOST_SUMS, Step, ceil_div, share_table
from cocolab.kernels.operators.matrix_vector import on_a_line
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


class BroadcastMethod(Method):
    """It multiplies every weight, but only by the pixels that there are."""

    name = "float_broadcast"
    generator: ClassVar[type[Broadcast]] = Broadcast
    is_substitute = reads_any_layout = True
    fitted: ClassVar[float] = 1.03  # the measured time over the cost

    def suits(self, layer: Layer) -> bool:
        return is_small(layer) and layer.is_dense and math.prod(layer.weight[1:]) <= LONG_FILTER

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        samples, planes = layer.input[0], _planes(layer)
        if samples == target.lanes or planes < target.lanes:  # no idle lane; too few to transpose
            return
        # A register is kept for the input, and perhaps one for a product on its way.
        spare = 2 if layer.dot and not layer.dot.is_one_instruction else 1
        for vectors in _VECTORS:
            most = min(target.registers - vectors - spare, MOST_SUMS) // vectors
            pixels, filters = min(most, _MOST_IN_A_TILE), vectors * target.lanes
            yield Schedule(vectors, pixels, filters, layer.weight[1], 1, method=self.name)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        kernel = self.kernel(layer, schedule)
        planes, group = _planes(layer), 0.0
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
        words = _planes(problem.layer) * math.prod(problem.layer.input[2:])
        return self.fitted * super().time(problem) - _CONVERSION * words * problem.is_in_other_tiles

    def tiled(self, layer: Layer) -> None:
        return None

    def writes_codes(self, layer: Layer, width: int) -> bool:
        return True

    def kernel(self, layer: Layer, schedule: Schedule) -> Broadcast:
        return Broadcast(pixels=schedule.cols, vectors=schedule.rows)

    def weights(
        self, layer: Layer, storage: Storage, group: int
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The weights as `[group, tap, plane, filter]`, and the arguments that go with them."""
        return _packed(storage, group), {}

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        kernel, borders = self.kernel(layer, schedule), borders_of(layer.windows, layer.input[2:])
        words = sum(len(border) * pixels for border, pixels in borders.items()) * layer.weight[1]
        loads = words * ceil_div(layer.weight[0], schedule.filters)
        return Work(loads, loads * kernel.vectors)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        schedule, (bias, source, result, residual, threads, _) = layer.schedule, operands
        assert schedule is not None
        kernel = replace(self.kernel(layer, schedule), epilogue=operands.epilogue(layer))
        filters, (weights, scaling) = len(bias), self.weights(layer, storage, schedule.filters)
        groups, taps, planes = weights.shape[:3]
        borders = borders_of(layer.windows, layer.input[2:])
        reads, writes = source.layout.with_channels(1), result.layout.with_channels(1)
        bands, lanes = _band_count(layer, groups, threads), writes.grid.lanes
        route = route_for(layer.windows, reads, writes, bands, kernel.pixels)
        bands, spare = len(route.bands) - 1, (0, -filters % schedule.filters)
        pitch = (ceil_div(planes, LINE_FLOATS) | 1) * LINE_FLOATS  # odd, to use all of the cache
        rows = int(np.diff(route.bands[:, 0]).max()) * lanes * pitch
        arguments = BroadcastArguments(
            source.place(),
            source.layout.channel_stride,
            **operands.epilogue_arguments(layer) | route._asdict() | scaling,
            bias=np.pad(bias, spare),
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


def is_small(layer: Layer) -> bool:
    pixels = math.prod(map(Window.positions, layer.windows, layer.input[2:]))
    return layer.groups == 1 and pixels <= _MOST_PIXELS


def _planes(layer: Layer) -> int:
    return ceil_div(layer.weight[1], layer.dot.width if layer.dot else 1)


def _band_count(layer: Layer, groups: int, threads: int) -> int:
    """Threads share the filters, unless those are too few, or each can keep to its own pixels."""
    vectors = math.prod(layer.tile)
    has_own_pixels = layer.is_flat and vectors >= _FEWEST_VECTORS * threads
    if vectors > _BAND_VECTORS or has_own_pixels or (groups < 4 * threads and groups % threads):
        return ceil_div(vectors, _BAND_VECTORS * threads) * threads
    return 1


@once_for_each_weight
def _packed(storage: Storage, filters: int) -> np.ndarray:
    stacked = stack_filters(storage.to_dense(), filters)
    by_tap = stacked.reshape(len(stacked), filters, storage.shape[1], -1)
    return on_a_line(by_tap.transpose(0, 3, 2, 1))
