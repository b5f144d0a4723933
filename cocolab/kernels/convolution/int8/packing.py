"""Lays a layer's int8 weights out in the slots and the order in which its kernel reads them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cocolab.kernels.codes import Coding, rounded_weight, scaling_arguments
from cocolab.kernels.convolution.int8.direct import IntegerConvolution
from cocolab.kernels.convolution.packing import Packed
from cocolab.storage import Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.integers import LARGEST_ACTIVATION, Levels
from cocolab.storage.rows import stack_filters


class Block(NamedTuple):
    """The entries for one block of channels, sorted by group."""

    slots: np.ndarray  # [entry, filter, slot]
    cells: np.ndarray
    entries: np.ndarray  # in each group


def largest_sums(sizes: np.ndarray, net: np.ndarray, zero_point: int) -> np.ndarray:
    """How far any input can take a sum, whose weights total `net`, or `sizes` without signs."""
    middle = LARGEST_ACTIVATION / 2
    return sizes * middle + np.abs(net * (middle - zero_point))


@once_for_each_weight
def sum_bits(storage: Storage, levels: Levels) -> int:
    """How many bits a layer's sums can come to, without the sign."""
    codes = rounded_weight(storage, levels.gains)[0].astype(np.int16)  # which has +128
    sizes, net = (each.sum((1, 2, 3), dtype=np.int32) for each in (np.abs(codes), codes))
    return int(largest_sums(sizes, net, levels.zero_point).max()).bit_length()


@once_for_each_weight
def pack_integers(
    storage: Storage,
    kernel: IntegerConvolution,
    block_of: Callable[[np.ndarray, IntegerConvolution, int], Block],
    coding: Coding,
    block_channels: int,
    lanes: int,
) -> Packed:
    """Round the weights, and lay out each block of channels by the method's `block_of`."""
    codes, scales = rounded_weight(storage, coding.levels.gains)
    codes = codes.reshape(*codes.shape[:2], -1)
    parts = np.split(codes, range(block_channels, codes.shape[1], block_channels), axis=1)
    blocks = [block_of(part, kernel, lanes) for part in parts]
    slots, cells, entries = map(np.concatenate, zip(*blocks, strict=True))
    return Packed(
        # A lane's slots travel as the bits of one float.
        weights=slots.astype(f"int{kernel.dot.slot_bits}", order="C").view(np.float32),
        cells=(blocks[0].cells if kernel.dense else cells).astype(np.uint16),
        patterns=np.zeros(0, np.uint16),
        bounds=running_total(entries).astype(np.int32),
        first_filters=np.arange(0, len(codes), kernel.filters, dtype=np.int32),
        entries=entries.reshape(len(blocks), -1).sum(axis=0),
        scaling=scaling_arguments(codes, scales, coding, kernel.filters),
    )


def in_cells(slots: np.ndarray, taps: np.ndarray, kernel: IntegerConvolution) -> Block:
    """The entries of `slots[filter, plane, tap, slot]`, for a patch that holds whole lanes."""
    cells = kernel.cell_of(np.arange(slots.shape[1])[:, None], taps).ravel()
    # As one number each, a lane's slots are quick to test and to move.
    words = np.ascontiguousarray(slots).view(f"int{8 * kernel.dot.width}")
    stacked = stack_filters(words, kernel.filters)
    kept = stacked.any(axis=1) | kernel.dense
    groups, columns = np.nonzero(kept)
    chosen = np.ascontiguousarray(stacked[groups, :, columns])[..., None].view(np.int8)
    return Block(chosen, cells if kernel.dense else cells[columns], kept.sum(axis=1))
