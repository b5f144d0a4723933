"""Chooses a convolution's schedule from a rough count of its cycles.

The count ignores how far the layer is pruned, so a new ratio finds its code already generated.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_

from cocolab.kernels.convolution_steps import kernel_for
from cocolab.kernels.kernel import BUSY_SUMS, ceil_div
from cocolab.kernels.layer import Layer, Schedule
from cocolab.kernels.patch import Patch
from cocolab.kernels.targets import Target
from cocolab.storage import Blocks

# A dense patch is read over and over, and should stay in the first-level cache. A pattern's
# loop needs several kernels to pay for starting it, which is worth reading from the second.
_DENSE_PATCH_BYTES, _SPARSE_PATCH_VECTORS = 24 * 1024, 3072
_MOST_SUMS = 24  # with more, LLVM's scheduler runs out of registers and spills

# Costs, in the time of one vector multiply-add.
_LOAD, _BROADCAST, _ENTRY, _COPY, _SEPARATE_POOL = 0.5, 0.6, 1.5, 5, 12
_USUAL_DENSITY = {"dense": 1, "fkw": 1 / 8, "block": 1 / 4, "csr": 1 / 8}


def choose_schedule(layer: Layer, target: Target, *, reorder: bool, reuse_loads: bool) -> Schedule:
    alike = replace(layer, name="", kept=0, input=(), residual=False, clamp=None)
    best = _cheapest(alike, target.lanes, target.registers)
    return replace(best, reorder=reorder, live_taps=best.live_taps if reuse_loads else 1)


@lru_cache(maxsize=1024)
def _cheapest(layer: Layer, lanes: int, registers: int) -> Schedule:
    return min(candidates(layer, lanes, registers), key=lambda schedule: cost(layer, schedule))


def candidates(layer: Layer, lanes: int, registers: int) -> Iterator[Schedule]:
    """Every register tile that leaves room for its operands."""
    taps = len(layer.patterns[0]) if layer.patterns else 1
    room = _DENSE_PATCH_BYTES // (4 * lanes) if layer.storage == "dense" else _SPARSE_PATCH_VECTORS
    heights = {"dense": range(1, registers // 4 + 1), "block": [Blocks.height]}
    for filters in heights.get(layer.storage, [1]):
        sizes = range(1, _MOST_SUMS // filters + 1)
        most = max((n for n in sizes if n * filters + min(n, filters) < registers), default=0)
        for rows in range(1, min(most, layer.tile[0]) + 1):
            for cols in range(1, min(most // rows, layer.tile[1]) + 1):
                spare = registers - 1 - max(rows * cols * filters, BUSY_SUMS)
                live_taps = ceil_div(taps, ceil_div(taps, spare))
                fitting = max(1, room // Patch.under(layer.windows, rows, cols).cells)
                channels = ceil_div(layer.weight[1], ceil_div(layer.weight[1], fitting))
                pool = layer.pool and not any(n % 2 for n in (rows, cols, *layer.tile))
                yield Schedule(rows, cols, filters, channels, live_taps, pool=pool)


def cost(layer: Layer, schedule: Schedule) -> float:
    kernel = kernel_for(layer, schedule)
    outputs, taps = schedule.rows * schedule.cols, len(kernel.patterns[0])
    sums = outputs * schedule.filters
    loading = _LOAD * input_loads(layer, schedule) + _BROADCAST * taps * schedule.filters
    waiting = taps * BUSY_SUMS / kernel.chains  # each sum waits for its previous multiply-add
    groups = ceil_div(layer.weight[0], schedule.filters)
    entries = groups * math.prod(layer.weight[1:]) * _USUAL_DENSITY[layer.storage] / taps
    tile = entries * max(taps * sums + loading + _ENTRY, waiting)
    tile += _COPY * layer.weight[1] * kernel.patch.cells
    tile += _SEPARATE_POOL * layer.weight[0] * outputs * (layer.pool and not schedule.pool)
    return tile * ceil_div(layer.tile[0], schedule.rows) * ceil_div(layer.tile[1], schedule.cols)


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
