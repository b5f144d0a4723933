"""What the int8 methods share: their register tiles, their costs, and the packing of weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import ClassVar

import numpy as np

from cocolab.kernels.convolution.direct_method import (
    FEWEST_ENTRIES,
    LARGEST_PATCH,
    NARROWING,
    NEAR_PATCH_BYTES,
    SPARSE_MARGIN,
    DirectMethod,
    equal_parts,
    loop_options,
    tile_count,
)
from cocolab.kernels.convolution.direct_steps import narrow_tiles
from cocolab.kernels.convolution.int8.direct import IntegerConvolution
from cocolab.kernels.convolution.int8.packing import Block, pack_integers
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Options, Problem, Turn
from cocolab.kernels.convolution.packing import Packed
from cocolab.kernels.convolution.patch import Patch
from cocolab.kernels.kernel import BUSY_SUMS, MOST_SUMS, ceil_div
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight

_ENTRY, _RUN, _COPY, _SEPARATE_POOL = 1.5, 30, 7, 12
_FITTED = 0.86  # the dense kernel's measured time over its cost
_BLOCKS_MARGIN = 1.03
_MOST_FILTERS = 8
_USUAL_SHARE = 1 / 2  # of its possible entries, that a sparse layer has


class IntegerMethod(DirectMethod):
    """The direct method on dot products. Its subclasses differ in what fills a lane's slots."""

    generator: ClassVar[type[IntegerConvolution]] = IntegerConvolution
    is_int8, cost_guides_search = True, False
    keeps_zeros: ClassVar[bool] = False  # so that every group of filters has the same entries

    def entries(self, storage: Storage, filters: int, width: int) -> float:
        """How many entries a group of so many filters has, on average."""
        raise NotImplementedError

    def block(self, codes: np.ndarray, kernel: IntegerConvolution, lanes: int) -> Block:
        """The entries of one block of channels, from `codes[filter, channel, tap]`."""
        raise NotImplementedError

    def spare_registers(self, target: Target) -> int:
        """One for the operand that passes, and one for a product on its way."""
        return 1 + (target.dot.width == 2)

    def most_channels(self, layer: Layer, tile: Schedule, target: Target, vectors: float) -> int:
        """The most channels whose patch has at most so many vectors. It may be none."""
        kernel = self.kernel(layer, tile)
        return min(int(vectors) // kernel.patch.cells * kernel.channels_in_a_cell, layer.weight[1])

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        width = target.dot.width  # so that a group of dense filters fills whole words
        heights = (
            range(width, _MOST_FILTERS + 1, width) if self.keeps_zeros else [layer.entry_filters]
        )
        sides = (range(1, min(side, MOST_SUMS) + 1) for side in layer.walked)
        for filters, rows, cols in product(heights, *sides):
            sums, held = rows * cols * filters, min(rows * cols, filters)
            # A lone filter's inputs go straight from memory into their products.
            spare = self.spare_registers(target) if filters > 1 else 1
            if sums <= min(MOST_SUMS, target.registers - held - spare):
                pool = layer.pool and not any(n % 2 for n in (rows, cols, *layer.tile))
                tile = Schedule(rows, cols, filters, 1, 1, pool=pool, method=self.name)
                if self.most_channels(layer, tile, target, LARGEST_PATCH):
                    yield tile

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        return self._cost(layer, schedule, self._usual_entries(layer))

    def schedule(self, problem: Problem) -> Schedule:
        return self._scheduled(problem)[0]

    def time(self, problem: Problem) -> float:
        schedule, entries = self._scheduled(problem)
        time = _FITTED * self._cost(problem.layer, schedule, entries)
        if self.keeps_zeros:
            return time
        if schedule.filters > 1 and self.generator is IntegerConvolution:
            return time * _BLOCKS_MARGIN  # but for its list of cells, it is the dense kernel
        # Beside a dot product of one instruction, taking words apart and lone loads weigh more.
        is_hampered = problem.target.dot.is_one_instruction
        return time * SPARSE_MARGIN * (self.overhead(schedule) if is_hampered else 1)

    def overhead(self, schedule: Schedule) -> float:
        """Its measured time over its cost, beside the dense kernel's."""
        return 1.3 if schedule.filters == 1 else 1.0

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        most = self.most_channels(problem.layer, tile, problem.target, LARGEST_PATCH)
        layer, step = problem.layer, self.kernel(problem.layer, tile).channels_in_a_cell
        cells = equal_parts(ceil_div(layer.weight[1], step), ceil_div(most, step))
        return {
            **loop_options(problem, tile, chosen),
            "channels": [min(count * step, layer.weight[1]) for count in cells],
            "packed": (False, True) if layer.is_flat and step > 1 else (True,),
        }

    def kernel(self, layer: Layer, schedule: Schedule) -> IntegerConvolution:
        assert layer.dot is not None
        return self.generator(
            Patch.under(layer.windows, schedule.rows, schedule.cols),
            schedule.filters,
            patterns=((0,),),
            live_taps=1,
            dense=self.keeps_zeros,
            reorder=True,
            pool=schedule.pool,
            unroll=schedule.unroll,
            uneven=narrow_tiles(layer, schedule) > 0,
            dot=layer.dot,
            packed=schedule.packed,
        )

    def pack(self, layer: Layer, storage: Storage, schedule: Schedule, lanes: int) -> Packed:
        kernel = self.kernel(layer, schedule)
        return pack_integers(storage, kernel, self.block, layer.coding, schedule.channels, lanes)

    def turn(self, layer: Layer, schedule: Schedule) -> Turn:
        """An entry is one word of weights for each filter, whatever the layer's format."""
        kernel = self.kernel(layer, schedule)
        return Turn(len(kernel.outputs) * kernel.cells_joined, kernel.sums, kernel.filters)

    def _scheduled(self, problem: Problem) -> tuple[Schedule, float]:
        """The schedule for the layer as it is pruned, and the entries of a group of filters."""
        layer, target = problem.layer, problem.target
        alike = replace(
            layer,
            name="",
            kept=0,
            input=(),
            residual=False,
            clamp=None,
            levels=None,
            sum_bits=0,
            rounding=None,
        )
        tile = _cheapest(self, alike, target)
        entries = _entries(problem.storage, self, tile.filters, target.dot.width)
        return self._blocked(layer, tile, target, entries), entries

    def _usual_entries(self, layer: Layer) -> float:
        assert layer.dot is not None
        entries = math.prod(layer.weight[1:]) / layer.dot.width
        return entries if self.keeps_zeros else entries * _USUAL_SHARE

    def _blocked(self, layer: Layer, tile: Schedule, target: Target, entries: float) -> Schedule:
        """Cut the channels into blocks for the first-level cache, unless loops get too short."""
        channels, near = layer.weight[1], NEAR_PATCH_BYTES / (4 * target.lanes)
        step = self.kernel(layer, tile).channels_in_a_cell
        if layer.is_flat and step > 1 and tile.filters > 1:  # its words are read where they lie
            return replace(tile, channels=channels, packed=False, unroll=2)
        for room in (near, 2 * near, LARGEST_PATCH):
            blocks = ceil_div(channels, max(1, self.most_channels(layer, tile, target, room)))
            if entries >= FEWEST_ENTRIES * blocks:
                break
        size = min(ceil_div(channels, blocks * step) * step, channels)
        return replace(tile, channels=size, unroll=2 if tile.filters > 1 else 1)

    def _cost(self, layer: Layer, schedule: Schedule, entries: float) -> float:
        kernel = self.kernel(layer, schedule)
        outputs, filters = schedule.rows * schedule.cols, layer.weight[0] // layer.groups
        loads = outputs * kernel.cells_joined + schedule.filters
        arithmetic = kernel.sums + outputs * (kernel.cells_joined - 1) / 2
        waiting = BUSY_SUMS if kernel.dot.width > 2 else 0  # pmaddwd's sums wait only for an add
        entry = max(arithmetic, loads, waiting) + min(arithmetic, loads) / 4 + _ENTRY
        runs = ceil_div(layer.weight[1], schedule.channels) * (_RUN + 2 * kernel.sums)
        tile = ceil_div(filters, schedule.filters) * (entries * entry + runs)
        tile += _COPY * kernel.patch_vectors(layer.weight[1]) * schedule.packed
        tile += _SEPARATE_POOL * filters * outputs * (layer.pool and not schedule.pool)
        covered = ceil_div(layer.walked[1], schedule.cols) * schedule.cols
        narrowing = NARROWING * narrow_tiles(layer, schedule) / covered
        return tile * tile_count(layer, schedule) * (1 - narrowing)


@lru_cache(maxsize=1024)
def _cheapest(method: IntegerMethod, layer: Layer, target: Target) -> Schedule:
    """The method's best register tile, however far the layer is pruned."""
    entries = method._usual_entries(layer)

    def cost(tile: Schedule) -> float:
        return method.cost(layer, method._blocked(layer, tile, target, entries))

    return min(method.tiles(layer, target), key=cost)


@once_for_each_weight
def _entries(storage: Storage, method: IntegerMethod, filters: int, width: int) -> float:
    return method.entries(storage, filters, width)
