"""Chooses a convolution's schedule from a rough count of its cycles.

The register tile ignores how far the layer is pruned, so a new ratio finds its code already
generated. Costs are in the time of one vector multiply-add.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_

from cocolab.graph.windows import Window
from cocolab.kernels.convolution.direct_steps import kernel_for, narrow_tiles
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.patch import Patch
from cocolab.kernels.convolution.winograd import Winograd
from cocolab.kernels.convolution.winograd_transforms import SQUARE
from cocolab.kernels.kernel import BUSY_SUMS, ceil_div
from cocolab.kernels.targets import Target
from cocolab.storage import Blocks

# A patch is read over and over, and should stay in the first-level cache. But sums are saved and
# fetched for each block of channels, so a very sparse layer does better to read from the second.
NEAR_PATCH_BYTES, FEWEST_ENTRIES, LARGEST_PATCH = 26 * 1024, 8, 3072
_MOST_LOOPS, _MANY_TILES, _LONG_LOOP = 20_000, 16, 3
_FEW_FILTERS, _FAR_BYTES = 32, 2**20
_UNROLL = {"dense": 4, "block": 2, "fkw": 1, "csr": 1}
MOST_SUMS = 24  # with more, LLVM's scheduler runs out of registers and spills
_LONGEST_STRIP = 14

_LOAD, _BROADCAST, _ENTRY, _COPY, _SEPARATE_POOL = 0.5, 0.6, 1.5, 5, 12
NARROWING = 0.7  # of its share, that a column less saves
_USUAL_DENSITY = {"dense": 1, "fkw": 1 / 8, "block": 1 / 4, "csr": 1 / 8}
# For each stored weight, and each vector of outputs.
_WEIGHT = {"dense": 1.15, "fkw": 1.35, "block": 1.35, "csr": 1.6}
# Winograd: for each product; each place of a channel or a filter; and each weight from memory.
_PRODUCT, _TRANSFORM, _FETCH = 1.2, 11, 1.0
_WINOGRAD_WINDOWS = [Window(taps=3), *(Window(taps=taps, stride=2) for taps in range(5, 9))]


def choose_schedule(
    layer: Layer, target: Target, *, reorder: bool, reuse_loads: bool, methods: Collection[str] = ()
) -> Schedule:
    """`methods` are those that may stand in for the direct one: "winograd" and "taps"."""
    if layer.is_depthwise:
        return min(strips(layer, target), key=lambda strip: _strip_cost(layer, strip))
    if "winograd" in methods and suits_winograd(layer):
        squares = min(winograd_tiles(layer, target), key=lambda s: _winograd_cost(layer, s))
        direct = layer.kept * math.prod(layer.tile) * _WEIGHT[layer.storage]
        if _winograd_cost(layer, squares) < direct:
            # With more sums a turn is long enough as it is, and unrolling would spill some.
            is_short = squares.cols * squares.filters <= 2 * BUSY_SUMS
            return replace(squares, unroll=_UNROLL["dense"] if is_short else 1)
    best = _direct(layer, target)
    if layer.patterns and not _is_learned(layer, best, target):
        if "taps" in methods and target.registers <= 2 * BUSY_SUMS:  # too few to share many loads
            return replace(_direct(layer.by_taps, target), method="taps")
        if layer.kept / len(layer.patterns[0]) < _LONG_LOOP * _loops(layer, best.channels):
            best = replace(best, channels=channels_within(layer, best, LARGEST_PATCH))
    return replace(best, reorder=reorder, live_taps=best.live_taps if reuse_loads else 1)


def _direct(layer: Layer, target: Target) -> Schedule:
    alike = replace(layer, name="", kept=0, input=(), residual=False, clamp=None)
    return _blocked(layer, _cheapest(alike, target), target)


def _is_learned(layer: Layer, schedule: Schedule, target: Target) -> bool:
    """A pattern's loop ends after a few turns, and the processor must guess when.

    It comes to guess right if there are not too many loops, and each runs for many tiles.
    """
    channels = channels_within(layer, schedule, NEAR_PATCH_BYTES / (4 * target.lanes))
    return _loops(layer, channels) <= _MOST_LOOPS and _count(layer, schedule) >= _MANY_TILES


def _loops(layer: Layer, channels: int) -> int:
    return layer.weight[0] * ceil_div(layer.weight[1], channels) * len(layer.patterns)


@lru_cache(maxsize=1024)
def _cheapest(layer: Layer, target: Target) -> Schedule:
    return min(register_tiles(layer, target), key=lambda schedule: cost(layer, schedule))


def register_tiles(layer: Layer, target: Target) -> Iterator[Schedule]:
    """Every one that leaves room for its operands."""
    taps, registers = len(layer.patterns[0]) if layer.patterns else 1, target.registers
    heights = {"dense": range(1, registers // 4 + 3), "block": [Blocks.height]}
    for filters in heights.get(layer.storage, [1]):
        sizes = range(1, MOST_SUMS // filters + 1)
        most = max((n for n in sizes if n * filters + min(n, filters) < registers), default=0)
        for rows in range(1, min(most, layer.walked[0]) + 1):
            for cols in range(1, min(most // rows, layer.walked[1]) + 1):
                spare = registers - 1 - max(rows * cols * filters, BUSY_SUMS)
                live_taps = ceil_div(taps, ceil_div(taps, spare))
                pool = layer.pool and not any(n % 2 for n in (rows, cols, *layer.tile))
                yield Schedule(rows, cols, filters, 1, live_taps, pool=pool)


def channels_within(layer: Layer, schedule: Schedule, vectors: float) -> int:
    """Equal blocks, whose patch has at most so many vectors."""
    cells, channels = (
        Patch.under(layer.windows, schedule.rows, schedule.cols).cells,
        layer.weight[1],
    )
    return ceil_div(channels, ceil_div(channels, max(1, int(vectors) // cells)))


def _blocked(layer: Layer, schedule: Schedule, target: Target) -> Schedule:
    """What is left to choose is mostly data, and so may depend on how far the layer is pruned."""
    taps = len(layer.patterns[0]) if layer.patterns else 1
    entries = layer.kept / (taps * layer.weight[0] * layer.weight[1])  # a filter's, in a channel
    near = NEAR_PATCH_BYTES / (4 * target.lanes)
    if layer.is_flat and 4 * math.prod(layer.input[1:]) > _FAR_BYTES:
        near /= 2  # to leave room for the next patch, which is on its way
    # Patterns share their loads, and so can afford some from the second cache for longer loops.
    fewest = FEWEST_ENTRIES * (1.5 if layer.patterns else 1)
    sizes = [channels_within(layer, schedule, room) for room in (near, 2 * near, LARGEST_PATCH)]
    channels = next((size for size in sizes if size * entries >= fewest), sizes[-1])
    # With few filters to share it, a copy costs more than it saves.
    packed = not layer.is_flat or layer.weight[0] // layer.groups > _FEW_FILTERS
    return replace(schedule, channels=channels, packed=packed, unroll=_UNROLL[layer.storage])


def cost(layer: Layer, schedule: Schedule) -> float:
    kernel = kernel_for(layer, schedule)
    outputs, taps = schedule.rows * schedule.cols, len(kernel.patterns[0])
    sums, filters = outputs * schedule.filters, layer.weight[0] // layer.groups
    loading = _LOAD * input_loads(layer, schedule) + _BROADCAST * taps * schedule.filters
    waiting = taps * BUSY_SUMS / kernel.chains  # each sum waits for its previous multiply-add
    groups = ceil_div(filters, schedule.filters)
    entries = groups * math.prod(layer.weight[1:]) * _USUAL_DENSITY[layer.storage] / taps
    tile = entries * max(taps * sums + loading + _ENTRY, waiting)
    tile += _COPY * layer.weight[1] * kernel.patch.cells
    tile += _SEPARATE_POOL * filters * outputs * (layer.pool and not schedule.pool)
    spared = narrow_tiles(layer, schedule) / layer.walked[1]
    return tile * _count(layer, schedule) * (1 - NARROWING * spared)


def _count(layer: Layer, schedule: Schedule) -> int:
    return math.prod(map(ceil_div, layer.walked, (schedule.rows, schedule.cols)))


def input_loads(layer: Layer, schedule: Schedule) -> float:
    """Vectors loaded for one entry on one register tile, on average over the patterns."""
    kernel, live = kernel_for(layer, schedule), schedule.live_taps
    # A set of cells is a number with one bit for each, so moving it by a tap is a shift.
    tile = sum(1 << kernel.patch.cell(row, col, 0) for row, col in kernel.outputs)
    under = {tap: tile << kernel.patch.cell(0, 0, tap) for tap in set().union(*kernel.patterns)}
    loads = sum(
        reduce(or_, (under[tap] for tap in pattern[first : first + live])).bit_count()
        for pattern in kernel.patterns
        for first in range(0, len(pattern), live)
    )
    return loads / len(kernel.patterns)


def strips(layer: Layer, target: Target) -> Iterator[Schedule]:
    """The register tiles of a depthwise layer: down the rows, and then across the columns."""
    for axis, window in enumerate(layer.windows):
        room = min(max(target.registers - 5 - window.taps, BUSY_SUMS), _LONGEST_STRIP)
        for length in range(1 + axis, min(room, layer.tile[axis]) + 1):
            rows, cols = (1, length) if axis else (length, 1)
            yield Schedule(rows, cols, 1, 1, window.taps, method="depthwise")


def _strip_cost(layer: Layer, strip: Schedule) -> float:
    outputs, along = strip.rows * strip.cols, layer.windows[strip.cols > 1]
    cells = min(along.span(outputs), outputs * along.taps)
    line = max(outputs, BUSY_SUMS) * along.taps + 2 * cells + 2 * BUSY_SUMS
    count = math.prod(map(ceil_div, layer.tile, (strip.rows, strip.cols)))
    return count * line / along.taps


def suits_winograd(layer: Layer) -> bool:
    down, across = (window.unpadded for window in layer.windows)
    return down == across and down in _WINOGRAD_WINDOWS and layer.groups == 1


def winograd_tiles(layer: Layer, target: Target) -> Iterator[Schedule]:
    for squares in range(1, min(_squares(layer), 4) + 1):
        filters = min(target.registers - 1 - squares, MOST_SUMS) // squares
        if squares <= filters:
            yield Schedule(1, squares, min(filters, 12), layer.weight[1], 1, method="winograd")


def _squares(layer: Layer) -> int:
    return math.prod(ceil_div(side, SQUARE) for side in layer.tile)


def _winograd_cost(layer: Layer, schedule: Schedule) -> float:
    kernel, runs = Winograd.for_layer(layer, schedule), ceil_div(_squares(layer), schedule.cols)
    filters, channels = layer.weight[0], layer.weight[1] * kernel.stride**2
    weights = kernel.places * channels * ceil_div(filters, schedule.filters) * schedule.filters
    products = weights * max(_PRODUCT * schedule.cols, 2 * _BROADCAST + _FETCH)
    transforms = _TRANSFORM * kernel.places * schedule.cols * (channels + filters)
    return runs * (products + transforms) + _FETCH * weights
