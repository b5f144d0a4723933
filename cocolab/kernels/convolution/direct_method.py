"""The direct method, which multiplies each stored weight once for each output, and its costs.

The register tile ignores how far the layer is pruned, so a new ratio finds its code already
generated.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from cocolab.graph.windows import Pair
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.convolution.direct_steps import direct_steps, kernel_for, narrow_tiles
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Options, Problem, Turn, Work
from cocolab.kernels.convolution.packing import Packed, pack
from cocolab.kernels.convolution.patch import Patch
from cocolab.kernels.kernel import BUSY_SUMS, MOST_SUMS, Step, ceil_div
from cocolab.kernels.targets import Target
from cocolab.storage import Storage

# A patch is read over and over, and should stay in the first-level cache. But sums are saved and
# fetched for each block of channels, so a very sparse layer does better to read from the second.
NEAR_PATCH_BYTES, FEWEST_ENTRIES, LARGEST_PATCH = 26 * 1024, 8, 3072
_MOST_LOOPS, _MANY_TILES, _LONG_LOOP = 20_000, 16, 3
_FEW_FILTERS, _FAR_BYTES = 32, 2**20
_WIDE_NEAR_BYTES = 32 * 1024
_WEIGHTS_IN_A_RUN = 2**19
_FILTER_BLOCKS = (1, 2, 4, 8, 16)

_LOAD, BROADCAST, _ENTRY, _COPY, _SEPARATE_POOL = 0.5, 0.6, 1.5, 5, 12
_MISPREDICTION = 100
NARROWING = 0.7  # of its share, that a column less saves
SPARSE_MARGIN = 1.15  # the model's error, within which a dense kernel is the safe choice


class _Rates(NamedTuple):
    """The time of each thing that a kernel does, fitted to layers of all formats."""

    product: float
    load: float
    far_load: float  # from the second cache
    weight: float
    loop: float
    saved_sum: float  # between blocks of channels
    copy: float  # of a cell


_RATES_AVX512 = _Rates(0.55, 0.93, 1.43, 0.9, 0, 2.1, 9)
_RATES_AVX2 = _Rates(0.55, 0.74, 0.84, 0.76, 4.4, 1.6, 6)


class DirectMethod(Method):
    name, generator, cost_guides_search = "direct", Convolution, True

    def suits(self, layer: Layer) -> bool:
        return not layer.is_depthwise

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        taps, registers = layer.entry_taps, target.registers
        for filters in range(1, registers // 4 + 3) if layer.is_dense else [layer.entry_filters]:
            sizes = range(1, MOST_SUMS // filters + 1)
            most = max((n for n in sizes if n * filters + min(n, filters) < registers), default=0)
            for rows in range(1, min(most, layer.walked[0]) + 1):
                for cols in range(1, min(most // rows, layer.walked[1]) + 1):
                    spare = registers - 1 - max(rows * cols * filters, BUSY_SUMS)
                    live_taps = ceil_div(taps, ceil_div(taps, spare))
                    pool = layer.pool and not any(n % 2 for n in (rows, cols, *layer.tile))
                    yield Schedule(rows, cols, filters, 1, live_taps, pool=pool, method=self.name)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        kernel, taps = kernel_for(layer, schedule), layer.entry_taps
        outputs = schedule.rows * schedule.cols
        sums, filters = outputs * schedule.filters, layer.weight[0] // layer.groups
        loading = _LOAD * _input_loads(kernel) + BROADCAST * taps * schedule.filters
        waiting = taps * BUSY_SUMS / kernel.chains  # each sum waits for its previous multiply-add
        groups = ceil_div(filters, schedule.filters)
        entries = groups * math.prod(layer.weight[1:]) * layer.costs.density / taps
        tile = entries * max(taps * sums + loading + _ENTRY, waiting)
        tile += _COPY * layer.weight[1] * kernel.patch.cells
        tile += _SEPARATE_POOL * filters * outputs * (layer.pool and not schedule.pool)
        spared = narrow_tiles(layer, schedule) / layer.walked[1]
        return tile * tile_count(layer, schedule) * (1 - NARROWING * spared)

    def schedule(self, problem: Problem) -> Schedule:
        layer, flags = problem.layer, problem.flags
        best = default_schedule(layer, problem.target)
        has_short_loops = layer.kept / layer.entry_taps < _LONG_LOOP * _loops(layer, best.channels)
        minds_them = not _is_wide(problem.target) or _sums(best) < BUSY_SUMS
        if has_short_loops and minds_them and not is_predicted(layer, problem.target):
            best = replace(best, channels=_channels_within(layer, best, LARGEST_PATCH))
        live_taps = best.live_taps if flags.reuse_loads else 1
        return replace(best, reorder=flags.reorder, live_taps=live_taps)

    def time(self, problem: Problem) -> float:
        layer, schedule, lanes = problem.layer, self.schedule(problem), problem.target.lanes
        kernel, rates = (
            kernel_for(layer, schedule),
            _RATES_AVX512 if _is_wide(problem.target) else _RATES_AVX2,
        )
        tiles, work = tile_count(layer, schedule), self.work(layer, schedule)
        blocks = ceil_div(layer.weight[1], schedule.channels)
        runs = tiles * ceil_div(layer.weight[0], schedule.filters) * blocks
        is_far = 4 * lanes * kernel.patch_vectors(schedule.channels) > 1.3 * NEAR_PATCH_BYTES
        load = rates.far_load if is_far or not schedule.packed else rates.load
        busy = rates.product * work.multiply_adds + load * work.loads
        waiting = work.multiply_adds * BUSY_SUMS / (kernel.sums * kernel.chains)
        if layer.patterns and kernel.sums * kernel.chains < BUSY_SUMS:
            waiting += _MISPREDICTION * runs * len(layer.patterns)  # too little work to hide it
        time = (
            max(busy + rates.weight * tiles * layer.kept, waiting)
            + (rates.loop * len(kernel.patterns) + rates.saved_sum * kernel.sums) * runs
            + rates.copy * tiles * layer.groups * kernel.patch_vectors(layer.weight[1])
        )
        return time if layer.is_dense else time * SPARSE_MARGIN

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        layer, flags = problem.layer, problem.flags
        shared_taps = equal_parts(layer.entry_taps, tile.live_taps)
        return {
            **loop_options(problem, tile, chosen),
            "reorder": (flags.reorder,),
            "live_taps": shared_taps if flags.reuse_loads else (1,),
            "channels": equal_parts(layer.weight[1], _channels_within(layer, tile, LARGEST_PATCH)),
            "packed": (False, True) if layer.is_flat else (True,),
        }

    def tiled(self, layer: Layer) -> Pair:
        return layer.walked

    def writes_codes(self, layer: Layer, width: int) -> bool:
        assert layer.schedule is not None
        is_aligned = layer.groups == 1 or layer.weight[0] // layer.groups % width == 0
        return is_aligned and layer.schedule.filters % width == 0

    def kernel(self, layer: Layer, schedule: Schedule) -> Convolution:
        return kernel_for(layer, schedule)

    def pack(self, layer: Layer, storage: Storage, schedule: Schedule, lanes: int) -> Packed:
        """The weights, in the order in which the kernel reads them."""
        return pack(storage, self.kernel(layer, schedule), schedule.channels)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        assert layer.schedule is not None
        return direct_steps(layer, storage, operands, self.kernel(layer, layer.schedule), self.pack)

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        turn = self.turn(layer, schedule)
        down, across = map(ceil_div, layer.walked, (schedule.rows, schedule.cols))
        tiles = down * (across - narrow_tiles(layer, schedule) / schedule.cols)
        outputs = tiles * schedule.rows * schedule.cols
        return Work(tiles * (layer.kept / turn.weights) * turn.loads, outputs * layer.kept)

    def turn(self, layer: Layer, schedule: Schedule) -> Turn:
        weights = layer.entry_taps * schedule.filters
        loads = _input_loads(self.kernel(layer, schedule))
        return Turn(loads, weights * schedule.rows * schedule.cols, weights)


def default_schedule(layer: Layer, target: Target) -> Schedule:
    """The cheapest register tile, with its blocks of channels."""
    alike = replace(layer, name="", kept=0, input=(), residual=False, clamp=None, rounding=None)
    return _blocked(layer, _cheapest(alike, target), target)


def is_predicted(layer: Layer, target: Target) -> bool:
    """Whether the processor comes to predict where each pattern's loop ends, after a few turns.

    It does if there are not too many loops, and each runs for many tiles.
    """
    schedule = default_schedule(layer, target)
    channels = _channels_within(layer, schedule, NEAR_PATCH_BYTES / (4 * target.lanes))
    return _loops(layer, channels) <= _MOST_LOOPS and tile_count(layer, schedule) >= _MANY_TILES


def loop_options(problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
    """The tuner's options for the loops that float32 and int8 have in common."""
    layer = problem.layer
    groups = ceil_div(layer.weight[0] // layer.groups, tile.filters)
    has_runs = problem.threads > 1 or chosen.filter_blocks > 1
    return {
        "pool": sorted({False, tile.pool}),
        "unroll": (1, 2) if layer.patterns else (1, 2, 4),
        "filter_blocks": [blocks for blocks in _FILTER_BLOCKS if blocks <= groups],
        "filters_first": (False, True) if has_runs else (False,),
        "chunks": problem.chunk_options,
    }


@lru_cache(maxsize=1024)
def equal_parts(total: int, most: int) -> list[int]:
    """The sizes, up to `most`, that cut `total` into parts as equal as can be."""
    return sorted({ceil_div(total, ceil_div(total, size)) for size in range(1, most + 1)})


def tile_count(layer: Layer, schedule: Schedule) -> int:
    return math.prod(map(ceil_div, layer.walked, (schedule.rows, schedule.cols)))


@lru_cache(maxsize=1024)
def _cheapest(layer: Layer, target: Target) -> Schedule:
    method = DirectMethod()
    tiles = list(method.tiles(layer, target))
    if _is_wide(target) and not (layer.is_dense or layer.patterns):
        # Wide vectors fill the first cache sooner. Fewer sums let more channels into each block.
        tiles = [tile for tile in tiles if _sums(tile) <= 2 * BUSY_SUMS]
    return min(tiles, key=lambda tile: method.cost(layer, tile))


def _is_wide(target: Target) -> bool:
    """Whether it takes the defaults that were fitted on AVX-512, and not those from AVX2."""
    return target.lanes > 8


def _sums(tile: Schedule) -> int:
    return tile.rows * tile.cols * tile.filters


def _blocked(layer: Layer, schedule: Schedule, target: Target) -> Schedule:
    """Choose the rest of a tile's schedule. It is mostly data, so may depend on the pruning."""
    entries = layer.kept / (layer.entry_taps * math.prod(layer.weight[:2]))  # in each kernel
    is_wide = _is_wide(target)
    near = (_WIDE_NEAR_BYTES if is_wide else NEAR_PATCH_BYTES) / (4 * target.lanes)
    # With few filters to share it, or with wide vectors, a copy costs more than it saves.
    has_few_filters = layer.weight[0] // layer.groups <= _FEW_FILTERS
    packed = not (layer.is_flat and (has_few_filters or (is_wide and schedule.filters > 1)))
    if layer.is_flat and 4 * math.prod(layer.input[1:]) > _FAR_BYTES and (packed or not is_wide):
        near /= 2  # to leave room for the next patch, which is on its way
    # Patterns share their loads, and so can afford some from the second cache for longer loops.
    fewest = FEWEST_ENTRIES * ((2 if is_wide else 1.5) if layer.patterns else 1)
    rooms = near, 2 * near, *[3 * near] * is_wide, LARGEST_PATCH
    sizes = [_channels_within(layer, schedule, room) for room in rooms]
    channels = next((size for size in sizes if size * entries >= fewest), sizes[-1])
    schedule = replace(schedule, channels=channels, packed=packed, unroll=layer.costs.unroll)
    if layer.is_flat and layer.kept > max(_WEIGHTS_IN_A_RUN, math.prod(layer.input[1:])):
        # The weights outweigh the input, so it is they that are read only once, and by one thread.
        runs = ceil_div(layer.kept, _WEIGHTS_IN_A_RUN)
        return replace(schedule, filter_blocks=runs, filters_first=True)
    return schedule


def _channels_within(layer: Layer, schedule: Schedule, vectors: float) -> int:
    """The size of equal blocks of channels, whose patch has at most so many vectors."""
    cells = Patch.under(layer.windows, schedule.rows, schedule.cols).cells
    return ceil_div(layer.weight[1], ceil_div(layer.weight[1], max(1, int(vectors) // cells)))


def _loops(layer: Layer, channels: int) -> int:
    """How many pattern loops a register tile runs. A layer without patterns has none."""
    return layer.weight[0] * ceil_div(layer.weight[1], channels) * len(layer.patterns)


def _input_loads(kernel: Convolution) -> float:
    """Vectors loaded for one entry on one register tile, on average over the patterns."""
    # A set of cells is a number with one bit for each, so moving it by a tap is a shift.
    tile = sum(1 << kernel.patch.cell(row, col, 0) for row, col in kernel.outputs)
    under = {tap: tile << kernel.patch.cell(0, 0, tap) for tap in set().union(*kernel.patterns)}
    loads = sum(
        reduce(or_, (under[tap] for tap in pattern[first : first + kernel.live_taps])).bit_count()
        for pattern in kernel.patterns
        for first in range(0, len(pattern), kernel.live_taps)
    )
    return loads / len(kernel.patterns)
