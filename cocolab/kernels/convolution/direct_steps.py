"""The steps of a convolution that multiplies each stored weight once for each output."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cocolab.kernels.convolution.direct import Convolution, ConvolutionArguments
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Operands
from cocolab.kernels.convolution.packing import Packed
from cocolab.kernels.convolution.patch import Patch
from cocolab.kernels.kernel import BUSY_SUMS, Place, Step, ceil_div, share_out
from cocolab.kernels.layout import Stored
from cocolab.storage import Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.choice import encode

# Each run of filters copies the patch again, so it should have this many multiply-adds a cell.
_WORK_FOR_A_COPY = 200
_LARGE_LAYER = 2**12  # weights, however many are kept
_FEW_PATTERNS, _SMALL_TILE = 8, 7
LONG_FILTER = 8192  # weights, past which one running sum may be off by over 1e-4

Pack = Callable[[Layer, Storage, Schedule, int], Packed]  # see `DirectMethod.pack`


def kernel_for(layer: Layer, schedule: Schedule) -> Convolution:
    patterns = layer.patterns or ((0,),)
    return Convolution(
        Patch.under(layer.windows, schedule.rows, schedule.cols),
        schedule.filters,
        patterns,
        schedule.live_taps,
        dense=layer.is_dense,
        reorder=schedule.reorder or not layer.patterns,
        pool=schedule.pool,
        packed=schedule.packed,
        unroll=schedule.unroll,
        uneven=narrow_tiles(layer, schedule) > 0,
        is_large=math.prod(layer.weight) >= _LARGE_LAYER,
        is_long=math.prod(layer.weight[1:]) > LONG_FILTER,
    )


def narrow_tiles(layer: Layer, schedule: Schedule) -> int:
    """How many register tiles of a row give up a column, so that the last does not overhang.

    They need code of their own for each pattern, which takes long to generate. That pays only
    with few patterns, on a tile so small that no large register tile would fit it otherwise.
    """
    width = layer.walked[1]
    overhang = -width % schedule.cols
    is_large = schedule.rows * schedule.cols > 2 * BUSY_SUMS
    pays = len(layer.patterns) <= _FEW_PATTERNS and width <= _SMALL_TILE and is_large
    has_one_loop = not layer.patterns or layer.dot
    fits = overhang < ceil_div(width, schedule.cols)
    return overhang if fits and (has_one_loop or pays) and not schedule.pool else 0


def direct_steps(
    layer: Layer, storage: Storage, operands: Operands, kernel: Convolution, pack: Pack
) -> list[Step]:
    """A step for each of the layer's groups, for the first slice of the batch."""
    bias, source, result, residual, *_ = operands
    kernel = replace(kernel, epilogue=operands.epilogue(layer))
    if layer.groups == 1:
        return [_step(layer, storage, operands, kernel, pack)]
    filters, channels = layer.weight[0] // layer.groups, layer.weight[1]
    steps, reorder = [], layer.schedule is not None and layer.schedule.reorder
    for n, weight in enumerate(np.split(storage.to_dense(), layer.groups)):
        part = encode(weight, storage.kind, layer.patterns or None, reorder=reorder)
        alone = replace(layer, weight=weight.shape, kept=part.weight.size, groups=1)
        if levels := layer.levels:
            gains = levels.gains[n * channels :][:channels]
            alone = replace(alone, levels=replace(levels, gains=gains))
        own = slice(n * filters, (n + 1) * filters)
        step = _step(alone, part, operands._replace(bias=bias[own]), kernel, pack)
        arguments = step.arguments._replace(
            source=_group_in(source, n, layer.groups),
            result=_group_in(result, n, layer.groups),
            residual=_group_in(residual or result, n, layer.groups),
            activation=step.arguments.activation[own],
            rounding=step.arguments.rounding[own],
            restoring=step.arguments.restoring[own],
        )
        steps.append(replace(step, arguments=arguments))
    return steps


def _group_in(tensor: Stored, number: int, groups: int) -> Place:
    return tensor.place(0, number * tensor.layout.slice_stride // groups)


def _step(
    layer: Layer, storage: Storage, operands: Operands, kernel: Convolution, pack: Pack
) -> Step:
    schedule, (bias, source, _, residual, threads, _) = layer.schedule, operands
    assert schedule is not None
    filters, channels = layer.weight[:2]
    layout = source.layout.flattened if layer.is_flat else source.layout
    packed = pack(layer, storage, schedule, layout.grid.lanes)
    corners = _corners(layer, schedule)
    tile_splits, group_splits = _splits(layer, kernel, packed.entries, len(corners), threads)
    runs = list(np.ndindex(len(tile_splits) - 1, len(group_splits) - 1))
    blocks = ceil_div(channels, schedule.channels)
    arguments = ConvolutionArguments(
        source.place(),
        layout.channel_stride,
        *layout.lines(0, layer.windows[0], layer.walked[0]),
        *layout.lines(1, layer.windows[1], layer.walked[1]),
        patch_rows=np.array(kernel.patch.down.sources, np.int64),
        **operands.epilogue_arguments(layer) | packed.scaling,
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
        chunk_runs=np.array(sorted(runs, key=lambda run: run[schedule.filters_first]), np.int32),
    )
    unfinished = int(np.diff(group_splits).max()) * schedule.filters * len(kernel.outputs)
    vectors = kernel.patch_vectors(schedule.channels) + unfinished * (blocks > 1)
    outputs = schedule.rows * (schedule.cols * len(corners) - corners[:, 2].sum())
    in_place = residual is not None and outputs == math.prod(layer.walked)
    in_place &= kernel.epilogue.can_overwrite_residual
    return Step(kernel, arguments, len(runs), vectors * layout.grid.lanes, in_place)


def _corners(layer: Layer, schedule: Schedule) -> np.ndarray:
    """Where each tile starts. Without narrow tiles, one that would overhang moves back."""
    tops, lefts = (
        np.minimum(np.arange(0, side, step), side - step)
        for side, step in zip(layer.walked, (schedule.rows, schedule.cols), strict=True)
    )
    is_narrow = np.arange(len(lefts)) < narrow_tiles(layer, schedule)
    if is_narrow.any():
        lefts = running_total(schedule.cols - is_narrow)[:-1]
    row = list(zip(lefts, is_narrow, strict=True))
    return np.array([(top, *tile) for top in tops for tile in row], np.int32)


def _splits(
    layer: Layer, kernel: Convolution, entries: np.ndarray, tiles: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Cut the work by tiles where there are enough of them, and else by filters as well."""
    tile_work = layer.kept * len(kernel.outputs)
    schedule = layer.schedule
    assert schedule is not None
    tile_runs, _ = share_out(tiles, tile_work, threads, schedule.chunks)
    wanted, _ = share_out(tiles * len(entries), tile_work // len(entries), threads, schedule.chunks)
    affordable = tile_work // (_WORK_FOR_A_COPY * layer.weight[1] * kernel.patch.cells)
    group_runs = min(max(1, wanted // tile_runs), max(affordable, ceil_div(threads, tile_runs)))
    if tile_runs < 8 * threads <= 8 * wanted:  # with few chunks, an odd one out leaves threads idle
        multiple = threads // math.gcd(threads, tile_runs)
        group_runs = ceil_div(group_runs, multiple) * multiple
    group_runs = max(group_runs, schedule.filter_blocks)
    if schedule.filter_blocks > 1 and not schedule.filters_first:
        tile_runs = tiles  # all runs of filters meet one tile while its input is in the cache
    # Reorder knows each filter's length, and cuts equal work rather than equal numbers.
    work = running_total(entries + 1 if kernel.reorder else np.ones_like(entries))
    group_splits = np.unique(np.searchsorted(work, np.linspace(0, work[-1], group_runs + 1)))
    tile_splits = np.linspace(0, tiles, tile_runs + 1).round()
    return tile_splits.astype(np.int32), group_splits.astype(np.int32)
