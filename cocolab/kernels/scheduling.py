"""Chooses a convolution's schedule from a rough count of its cycles."""

from collections.abc import Iterator

from cocolab.kernels.convolution_steps import kernel_for
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layer import Layer, Schedule
from cocolab.kernels.patch import Patch
from cocolab.kernels.targets import Target
from cocolab.storage import Blocks

PATCH_BYTES = 48 * 1024


def choose_schedule(layer: Layer, target: Target, *, reorder: bool, reuse_loads: bool) -> Schedule:
    options = candidates(layer, target, reorder=reorder, reuse_loads=reuse_loads)
    return min(options, key=lambda schedule: cycles(layer, schedule))


def candidates(
    layer: Layer, target: Target, *, reorder: bool, reuse_loads: bool
) -> Iterator[Schedule]:
    """Every register tile that fits in the registers."""
    taps = len(layer.patterns[0]) if layer.patterns else 1
    heights = {"dense": (1, 2, 3, 4, 6, 8), "block": (Blocks.height,)}.get(layer.storage, (1,))
    for filters in heights:
        most = (target.registers - 1 - filters) // filters
        for rows in range(1, min(most, layer.tile[0]) + 1):
            for cols in range(1, min(most // rows, layer.tile[1]) + 1):
                spare = (target.registers - 1 - rows * cols * filters) // filters
                live = ceil_div(taps, ceil_div(taps, spare)) if reuse_loads else 1
                cells = Patch.under(layer.windows, rows, cols).cells
                fit = max(1, PATCH_BYTES // (cells * target.lanes * 4))
                channels = ceil_div(layer.weight[1], ceil_div(layer.weight[1], fit))
                pool = layer.pool and not any(n % 2 for n in (rows, cols, *layer.tile))
                yield Schedule(rows, cols, filters, channels, live, reorder, pool)


def cycles(layer: Layer, schedule: Schedule) -> float:
    kernel = kernel_for(layer, schedule)
    sums = schedule.rows * schedule.cols * schedule.filters
    taps = len(kernel.patterns[0])
    tiles = ceil_div(layer.tile[0], schedule.rows) * ceil_div(layer.tile[1], schedule.cols)
    return tiles * (max(sums, 8) * taps + 4) * layer.kept / taps / schedule.filters
