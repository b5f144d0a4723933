"""Lays a layer's int8 weights out in the slots and the order in which its kernel reads them."""

from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.convolution.int8.direct import IntegerConvolution, squares_of
from cocolab.kernels.convolution.packing import Packed
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.reuse import once_for_each_weight
from cocolab.storage import Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.integers import Levels, round_filters, with_gains
from cocolab.storage.patterns import mask_of, masks_of
from cocolab.storage.rows import stack_filters


class _Block(NamedTuple):
    """The entries for one block of channels, sorted by group."""

    slots: np.ndarray  # [entry, filter, slot]
    cells: np.ndarray
    entries: np.ndarray  # in each group


@once_for_each_weight
def pack_integers(
    storage: Storage, kernel: IntegerConvolution, levels: Levels, block_channels: int, lanes: int
) -> tuple[Packed, dict[str, Any]]:
    """Also gives the arguments that only an int8 kernel has."""
    weight = with_gains(storage.to_dense(), levels.gains)
    codes, scales = round_filters(weight.reshape(*weight.shape[:2], -1), (1, 2))
    parts = np.split(codes, range(block_channels, codes.shape[1], block_channels), axis=1)
    blocks = [
        _gathered(part, kernel, lanes) if kernel.method == "gather" else _in_cells(part, kernel)
        for part in parts
    ]
    slots, cells, entries = map(np.concatenate, zip(*blocks, strict=True))
    packed = Packed(
        # A lane's slots travel as the bits of one float.
        weights=slots.astype(f"int{kernel.dot.slot_bits}", order="C").view(np.float32),
        cells=(blocks[0].cells if kernel.dense else cells).astype(np.uint16),
        patterns=np.zeros(0, np.uint16),
        bounds=running_total(entries).astype(np.int32),
        first_filters=np.arange(0, len(weight), kernel.filters, dtype=np.int32),
        entries=entries.reshape(len(blocks), -1).sum(axis=0),
    )
    spare = 0, -len(weight) % kernel.filters
    starts = (kernel.dot.offset - levels.zero_point) * codes.sum(axis=(1, 2))
    return packed, {
        "levels": np.array([levels.zero_point, *levels.reciprocals], np.float32),
        "starts": np.pad(starts.astype(np.int32), spare),
        "scales": np.pad(scales.ravel() * np.float32(levels.scale), spare),
    }


def by_channels(codes: np.ndarray, width: int) -> np.ndarray:
    """`[filter, channel, tap]` as `[filter, plane, tap, slot]`."""
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % width), (0, 0)))
    return padded.reshape(len(codes), -1, width, codes.shape[2]).transpose(0, 1, 3, 2)


def by_squares(codes: np.ndarray, width: int) -> np.ndarray:
    """`[filter, channel, tap]` as `[filter, channel, square, slot]`."""
    return codes[:, :, squares_of(width)] * covers(width)[masks_of(codes)]


@cache
def covers(width: int) -> np.ndarray:
    """`[mask, square, slot]`: the slots that take a kernel's taps, in the fewest squares."""
    squares = squares_of(width)
    taken = np.zeros((512, len(squares), width), bool)
    sizes = range(len(squares), 0, -1)  # the smaller covers come later, and overwrite
    for chosen in (c for size in sizes for c in combinations(range(len(squares)), size)):
        cover, covered = np.zeros_like(taken[0]), set[int]()
        for square in chosen:
            cover[square] = [tap not in covered for tap in squares[square]]
            covered.update(squares[square])
        taken[np.arange(512) & ~mask_of(tuple(covered)) == 0] = cover
    taken[0] = False
    return taken


def _in_cells(codes: np.ndarray, kernel: IntegerConvolution) -> _Block:
    """For the methods whose patch already holds whole lanes."""
    width = kernel.dot.width
    if kernel.method == "squares":
        slots, taps = by_squares(codes, width), np.array(squares_of(width))[:, 0]
    else:
        slots, taps = by_channels(codes, width), np.arange(codes.shape[2])
    cells = kernel.cell_of(np.arange(slots.shape[1])[:, None], taps).ravel()
    # As one number each, a lane's slots are quick to test and to move.
    words = np.ascontiguousarray(slots).view(f"int{8 * width}")
    stacked = stack_filters(words, kernel.filters)
    kept = stacked.any(axis=1) | kernel.dense
    groups, columns = np.nonzero(kept)
    chosen = np.ascontiguousarray(stacked[groups, :, columns])[..., None].view(np.int8)
    return _Block(chosen, cells if kernel.dense else cells[columns], kept.sum(axis=1))


def _gathered(codes: np.ndarray, kernel: IntegerConvolution, lanes: int) -> _Block:
    """A group's columns are cut into equal runs, one for each slot. Cells count in bytes."""
    width, slot_bytes = kernel.dot.width, kernel.dot.slot_bits // 8
    stacked = stack_filters(codes, kernel.filters)
    kept = stacked.any(axis=1)
    groups, columns = np.nonzero(kept)
    counts = kept.sum(axis=1)
    entries = -(-counts // width)
    slot, turn = np.divmod(np.arange(len(groups)) - running_total(counts)[groups], entries[groups])
    entry = running_total(entries)[groups] + turn

    slots = np.zeros((entries.sum(), kernel.filters, width), np.int8)
    slots[entry, :, slot] = stacked[groups, :, columns]
    read = np.zeros((len(slots), width), np.int64)  # a spare slot reads column 0, to no effect
    read[entry, slot] = columns
    channel, tap = np.divmod(read, codes.shape[2])
    sideways = channel // ceil_div(codes.shape[1], width) - np.arange(width)
    vectors = kernel.margin + kernel.cell_of(channel, tap)
    return _Block(slots, (4 * lanes * vectors + slot_bytes * sideways).ravel(), entries)
