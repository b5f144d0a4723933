"""Lays a layer's weights out in the order in which its generated convolution reads them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.epilogue import Epilogue
from cocolab.kernels.kernel import ceil_div
from cocolab.storage import Dense, Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.rows import stack_filters


@dataclass(frozen=True)
class Packed:
    """The stored entries, cut into blocks of channels and sorted by block, group and pattern."""

    weights: np.ndarray  # [entry, tap, filter]
    cells: np.ndarray  # where in the block's patch each entry starts
    patterns: np.ndarray  # each entry's pattern, where they are not sorted by it
    bounds: np.ndarray  # the first entry of each (block, group, pattern)
    first_filters: np.ndarray  # the output channel at which each group starts
    entries: np.ndarray  # in each group
    scaling: dict[str, Any] = field(default_factory=dict)  # the arguments that only int8 has


def pack(storage: Storage, kernel: Convolution, block_channels: int) -> Packed:
    # Narrow tiles come and go with the picture's width, and read the same weights.
    return _packed(storage, replace(kernel, uneven=False, epilogue=Epilogue()), block_channels)


@once_for_each_weight
def _packed(storage: Storage, kernel: Convolution, block_channels: int) -> Packed:
    if isinstance(storage, Dense):
        return _pack_dense(storage, kernel, block_channels)
    first_filters, group, column, pattern, weights = storage.entries()
    channel, tap = np.divmod(column, math.prod(storage.shape[2:]))
    groups, blocks = len(first_filters), ceil_div(storage.shape[1], block_channels)
    block, channel = np.divmod(channel, block_channels)
    cells = kernel.cell_of(channel, tap)
    run, runs = block * groups + group, blocks * groups
    if kernel.reorder:
        run, runs = run * len(kernel.patterns) + pattern, runs * len(kernel.patterns)
    order = np.argsort(run, kind="stable") if kernel.reorder else np.lexsort((cells, run))
    return Packed(
        weights=weights.take(order, axis=0),
        cells=cells[order].astype(np.uint16),
        patterns=pattern[order[:0] if kernel.reorder else order].astype(np.uint16),
        bounds=running_total(np.bincount(run, minlength=runs)).astype(np.int32),
        first_filters=first_filters.astype(np.int32),
        entries=np.bincount(group, minlength=groups),
    )


def _pack_dense(storage: Dense, kernel: Convolution, block_channels: int) -> Packed:
    taps = math.prod(storage.shape[2:])
    stacked = stack_filters(storage.weight, kernel.filters).transpose(0, 2, 1)
    groups, columns = stacked.shape[:2]
    step = block_channels * taps
    blocks = [stacked[:, first : first + step] for first in range(0, columns, step)]
    channel, tap = np.divmod(np.arange(step), taps)
    lengths = np.repeat([block.shape[1] for block in blocks], groups)
    return Packed(
        weights=np.concatenate([block.ravel() for block in blocks]),
        cells=kernel.cell_of(channel, tap).astype(np.uint16),
        patterns=np.zeros(0, np.uint16),
        bounds=running_total(lengths).astype(np.int32),
        first_filters=np.arange(groups, dtype=np.int32) * kernel.filters,
        entries=np.full(groups, columns),
    )
