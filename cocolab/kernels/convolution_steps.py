"""From a scheduled layer and its weights to the steps that compute it."""

import math

import numpy as np

from cocolab.graph.operators import UNBOUNDED
from cocolab.kernels.convolution import Convolution, ConvolutionArguments
from cocolab.kernels.kernel import Step, ceil_div, share_out
from cocolab.kernels.layer import Layer, Schedule
from cocolab.kernels.layout import Stored
from cocolab.kernels.packing import pack
from cocolab.kernels.patch import Patch
from cocolab.storage import Storage
from cocolab.storage.arrays import running_total

# Each run of filters copies the patch again, so it should have this many multiply-adds a cell.
_WORK_FOR_A_COPY = 48


def kernel_for(layer: Layer, schedule: Schedule) -> Convolution:
    patterns = layer.patterns or ((0,),)
    return Convolution(
        Patch.under(layer.windows, schedule.rows, schedule.cols),
        schedule.filters,
        patterns,
        schedule.live_taps,
        dense=layer.storage == "dense",
        reorder=schedule.reorder or not layer.patterns,
        pool=schedule.pool,
    )


def convolution_steps(
    layer: Layer,
    storage: Storage,
    bias: np.ndarray,
    source: Stored,
    result: Stored,
    residual: Stored | None,
    threads: int,
) -> list[Step]:
    """One step for each slice of the batch."""
    schedule = layer.schedule
    assert schedule is not None
    kernel = kernel_for(layer, schedule)
    filters, channels = layer.weight[:2]
    packed = pack(storage, kernel, schedule.channels)
    rows, row_masks = source.layout.lines(0, layer.windows[0], layer.tile[0])
    cols, col_masks = source.layout.lines(1, layer.windows[1], layer.tile[1])
    corners = _corners(layer, schedule)
    tile_splits, group_splits = _splits(layer, kernel, packed.entries, len(corners), threads)
    blocks = ceil_div(channels, schedule.channels)
    arguments = ConvolutionArguments(
        source=source.place(),
        source_stride=source.layout.channel_stride,
        row_offsets=rows,
        row_masks=row_masks,
        col_offsets=cols,
        col_masks=col_masks,
        patch_rows=np.array(kernel.patch.down.sources, np.int64),
        result=result.place(),
        result_stride=result.layout.channel_stride,
        result_pitch=result.layout.row_stride,
        residual=result.place(),
        has_residual=residual is not None,
        clamp=np.array(layer.clamp or UNBOUNDED, np.float32),
        bias=np.pad(bias, (0, -filters % schedule.filters)),
        weights=packed.weights,
        cells=packed.cells,
        patterns=packed.patterns,
        bounds=packed.bounds,
        first_filters=packed.first_filters,
        filters=filters,
        groups=len(packed.entries),
        channels=channels,
        block_channels=schedule.channels,
        blocks=blocks,
        corners=corners,
        tile_splits=tile_splits,
        group_splits=group_splits,
        group_runs=len(group_splits) - 1,
    )
    unfinished = int(np.diff(group_splits).max()) * schedule.filters * len(kernel.outputs)
    vectors = schedule.channels * kernel.patch.cells + unfinished * (blocks > 1)
    chunks = (len(tile_splits) - 1) * (len(group_splits) - 1)
    return [
        Step(
            kernel,
            arguments._replace(
                source=source.place(number),
                result=result.place(number),
                residual=(residual or result).place(number),
            ),
            chunks,
            vectors * source.layout.grid.lanes,
        )
        for number in range(source.layout.slices)
    ]


def _corners(layer: Layer, schedule: Schedule) -> np.ndarray:
    """A register tile that would overhang moves back instead, and repeats a few outputs."""
    tops, lefts = (
        np.minimum(np.arange(0, side, step), side - step)
        for side, step in zip(layer.tile, (schedule.rows, schedule.cols), strict=True)
    )
    return np.array([(top, left) for top in tops for left in lefts], np.int32)


def _splits(
    layer: Layer, kernel: Convolution, entries: np.ndarray, tiles: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Cut the work by tiles where there are enough of them, and else by filters as well."""
    tile_work = layer.kept * len(kernel.outputs)
    tile_runs, _ = share_out(tiles, tile_work, threads)
    wanted, _ = share_out(tiles * len(entries), tile_work // len(entries), threads)
    affordable = tile_work // (_WORK_FOR_A_COPY * layer.weight[1] * kernel.patch.cells)
    group_runs = min(max(1, wanted // tile_runs), max(affordable, ceil_div(threads, tile_runs)))
    if tile_runs < 8 * threads <= 8 * wanted:  # with few chunks, an odd one out leaves threads idle
        multiple = threads // math.gcd(threads, tile_runs)
        group_runs = ceil_div(group_runs, multiple) * multiple
    # Reorder knows each filter's length, and cuts equal work rather than equal numbers.
    work = running_total(entries + 1 if kernel.reorder else np.ones_like(entries))
    group_splits = np.unique(np.searchsorted(work, np.linspace(0, work[-1], group_runs + 1)))
    tile_splits = np.linspace(0, tiles, tile_runs + 1).round()
    return tile_splits.astype(np.int32), group_splits.astype(np.int32)
