"""Chooses which layers run in int8, and their schedules. Costs are as in `scheduling`."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from cocolab.kernels.convolution.direct_steps import integer_kernel_for, narrow_tiles
from cocolab.kernels.convolution.int8.packing import by_channels, covers
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.scheduling import (
    FEWEST_ENTRIES,
    LARGEST_PATCH,
    MOST_SUMS,
    NARROWING,
    NEAR_PATCH_BYTES,
    suits_winograd,
)
from cocolab.kernels.dot_product import SDOT
from cocolab.kernels.kernel import BUSY_SUMS, ceil_div
from cocolab.kernels.reuse import once_for_each_weight
from cocolab.kernels.targets import Target
from cocolab.storage import Blocks, Storage
from cocolab.storage.integers import FEWEST_CHANNELS, LARGEST_ACTIVATION, LARGEST_WEIGHT
from cocolab.storage.patterns import masks_of
from cocolab.storage.rows import stack_filters

_LONGEST_FILTER = (2**31 - 1) // (LARGEST_ACTIVATION * LARGEST_WEIGHT)  # or a sum might overflow
_WINOGRADS_DENSITY, _WINOGRADS_SIDE = 0.5, 12  # from these on, it beats two products in a lane
_GATHERED_BYTES = 2**16  # as far as an entry's cells can count
_ENTRY, _RUN, _COPY, _SEPARATE_POOL = 1.5, 30, 7, 12
_USUAL_SHARE = 1 / 2  # of its possible entries, that a sparse layer has


def suits_int8(layer: Layer, storage: Storage, target: Target, methods: Collection[str]) -> bool:
    """Neither the batch nor the tuner has a say, since the choice shows in the answer."""
    if layer.weight[1] < FEWEST_CHANNELS or math.prod(layer.weight[1:]) > _LONGEST_FILTER:
        return False
    if math.prod(layer.input[2:]) == 1 or not np.isfinite(storage.weight).all():
        return False
    is_for_winograd = (
        "winograd" in methods
        and suits_winograd(layer)
        and layer.kept > _WINOGRADS_DENSITY * math.prod(layer.weight)
        and min(layer.input[2:]) >= _WINOGRADS_SIDE
    )
    return target.dot.width > 2 or not is_for_winograd


def integer_tiles(layer: Layer, target: Target, *, free: bool) -> dict[str, list[Schedule]]:
    """The register tiles of each method. Unless the choice is `free`, only the format's own."""
    methods = {
        "dense": ["dense"],
        "block": ["gather", "channels"],
        "fkw": ["squares"],
        "csr": ["channels"],
    }[layer.storage]
    if free and layer.storage != "dense":
        has_squares = layer.storage != "block" and layer.weight[2:] == (3, 3)
        methods += ["channels", "dense", *["squares"] * has_squares]
    tiles = {method: list(_register_tiles(layer, target, method)) for method in methods}
    return {method: found for method, found in tiles.items() if found}


def most_channels(layer: Layer, schedule: Schedule, target: Target, vectors: float) -> int:
    """Whose patch has at most so many vectors. It may be none."""
    kernel = integer_kernel_for(layer, schedule)
    if schedule.method == "gather":
        vectors = min(vectors, _GATHERED_BYTES // (4 * target.lanes) - 2 * kernel.margin)
    return min(int(vectors) // kernel.patch.cells * kernel.channels_in_a_cell, layer.weight[1])


def choose_integer_schedule(
    layer: Layer, storage: Storage, target: Target, *, free: bool
) -> Schedule:
    alike = replace(layer, name="", kept=0, input=(), residual=False, clamp=None, levels=None)
    choices = []
    for tile in _cheapest(alike, target, free):
        entries = _entries(storage, tile.method, tile.filters, target.dot.width)
        schedule = _blocked(layer, tile, target, entries)
        choices.append((_cost(layer, schedule, entries), schedule))
    return min(choices, key=lambda choice: choice[0])[1]


def _register_tiles(layer: Layer, target: Target, method: str) -> Iterator[Schedule]:
    heights = [Blocks.height if layer.storage == "block" else 1]
    # One for the operand that passes, and one for a product or a cell on its way.
    spare = 1 + (target.dot.width == 2 or method == "gather")
    if method == "gather" and target.dot == SDOT:
        spare += 3  # NEON cannot OR from memory
    for filters in range(1, target.registers // 4 + 3) if method == "dense" else heights:
        for rows, cols in product(*(range(1, min(side, MOST_SUMS) + 1) for side in layer.walked)):
            sums, held = rows * cols * filters, min(rows * cols, filters)
            # A lone filter's inputs go straight from memory into their products.
            if sums <= min(MOST_SUMS, target.registers - held - (spare if filters > 1 else 1)):
                pool = layer.pool and not any(n % 2 for n in (rows, cols, *layer.tile))
                tile = Schedule(rows, cols, filters, 1, 1, pool=pool, method=method)
                if most_channels(layer, tile, target, LARGEST_PATCH):
                    yield tile


@lru_cache(maxsize=1024)
def _cheapest(layer: Layer, target: Target, free: bool) -> list[Schedule]:
    """For each method, however far the layer is pruned."""

    def usual_cost(tile: Schedule) -> float:
        entries = math.prod(layer.weight[1:]) / target.dot.width
        entries *= 1 if tile.method == "dense" else _USUAL_SHARE
        return _cost(layer, _blocked(layer, tile, target, entries), entries)

    return [min(own, key=usual_cost) for own in integer_tiles(layer, target, free=free).values()]


@once_for_each_weight
def _entries(storage: Storage, method: str, height: int, width: int) -> float:
    """That a group of filters has, on average."""
    filters, channels, *window = storage.shape
    if method == "dense":
        return ceil_div(channels, width) * math.prod(window)
    if method == "gather":
        return storage.weight.size / (filters * width)
    kept = storage.to_dense().reshape(filters, channels, -1) != 0
    if method == "squares":
        return covers(width).any(axis=2).sum(axis=1)[masks_of(kept)].sum() / filters
    words = np.ascontiguousarray(by_channels(kept, width)).view(f"int{8 * width}")
    return stack_filters(words, height).any(axis=1).sum(axis=1).mean()


def _blocked(layer: Layer, tile: Schedule, target: Target, entries: float) -> Schedule:
    """Equal blocks of channels that stay in the first-level cache, unless loops get too short."""
    channels, near = layer.weight[1], NEAR_PATCH_BYTES / (4 * target.lanes)
    step = integer_kernel_for(layer, tile).channels_in_a_cell
    for room in (near, 2 * near, LARGEST_PATCH):
        blocks = ceil_div(channels, max(1, most_channels(layer, tile, target, room)))
        if entries >= FEWEST_ENTRIES * blocks:
            break
    size = min(ceil_div(channels, blocks * step) * step, channels)
    return replace(tile, channels=size, unroll=2 if tile.filters > 1 else 1)


def _cost(layer: Layer, schedule: Schedule, entries: float) -> float:
    kernel = integer_kernel_for(layer, schedule)
    outputs, filters = schedule.rows * schedule.cols, layer.weight[0] // layer.groups
    loads = outputs * kernel.cells_joined + schedule.filters
    arithmetic = kernel.sums + outputs * (kernel.cells_joined - 1) / 2
    waiting = BUSY_SUMS if kernel.dot.width > 2 else 0  # pmaddwd's sums wait only for an addition
    entry = max(arithmetic, loads, waiting) + min(arithmetic, loads) / 4 + _ENTRY
    runs = ceil_div(layer.weight[1], schedule.channels) * (_RUN + 2 * kernel.sums)
    tile = ceil_div(filters, schedule.filters) * (entries * entry + runs)
    tile += _COPY * layer.weight[1] * kernel.patch.cells
    tile += _SEPARATE_POOL * filters * outputs * (layer.pool and not schedule.pool)
    tiles = math.prod(map(ceil_div, layer.walked, (schedule.rows, schedule.cols)))
    covered = ceil_div(layer.walked[1], schedule.cols) * schedule.cols
    return tile * tiles * (1 - NARROWING * narrow_tiles(layer, schedule) / covered)
