"""Lays U out in the order in which Winograd's kernel reads it."""

from typing import NamedTuple

import numpy as np

from cocolab.kernels.convolution.winograd.kernel import COLUMN_FLOATS, Winograd
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.arrays import running_total

_NONE = np.zeros(0, np.uint16)


class PackedPlaces(NamedTuple):
    """The entries, sorted by block of filters, place, block of channels and group: by *run*."""

    weights: np.ndarray  # see `Winograd.entry_floats`; a column is where its inputs start in V
    bounds: np.ndarray  # the first entry of each run
    first_filters: np.ndarray  # [run, row], counted from the block's first, if it is sparse


def pack(
    u: np.ndarray, kernel: Winograd, block_filters: int, block_channels: int, lanes: int
) -> PackedPlaces:
    """Cut `u[filter, channel, place]` into blocks, and list the entries of each run."""
    filled = ceil_div(block_filters, kernel.filters) * kernel.filters
    blocks = ceil_div(len(u), block_filters), ceil_div(u.shape[1], block_channels)
    # As bits, since a pair of halves is no number.
    matrices = np.zeros((blocks[0], kernel.places, filled, blocks[1] * block_channels), np.int32)
    for matrix, first in zip(matrices, range(0, len(u), block_filters), strict=True):
        own = u[first : first + block_filters].view(np.int32)
        matrix[:, : len(own), : u.shape[1]] = own.transpose(2, 0, 1)
    split = matrices.reshape(*matrices.shape[:2], -1, kernel.height, blocks[1], block_channels)
    by_row = split.transpose(0, 1, 4, 2, 5, 3)  # ..., block of channels, row, channel, filter
    if not kernel.dense:
        return _sparse(by_row.reshape(-1, *by_row.shape[3:]), kernel, lanes)
    entries = np.full(by_row.shape[:4], block_channels)
    return PackedPlaces(np.ascontiguousarray(by_row).view(np.float32), _bounds(entries), _NONE)


def _sparse(matrices: np.ndarray, kernel: Winograd, lanes: int) -> PackedPlaces:
    """Rows of about one length make a group, and the shorter ones are filled with zeros."""
    kept = matrices.any(axis=3)
    lengths = kept.sum(axis=2)
    order = np.argsort(-lengths, axis=1, kind="stable")
    bounds = _bounds(np.take_along_axis(lengths, order, axis=1)[:, :: kernel.rows])
    matrix, row, channel = np.nonzero(kept)
    ranks = np.argsort(order, axis=1) + np.arange(len(order))[:, None] * order.shape[1]
    run, seat = np.divmod(ranks[matrix, row], kernel.rows)
    turn = np.arange(len(row)) - running_total(lengths.ravel())[matrix * order.shape[1] + row]
    weights = np.zeros((bounds[-1], kernel.rows, kernel.height), np.int32)
    columns = np.zeros((bounds[-1], kernel.rows + kernel.rows % 2), np.uint16)
    weights[bounds[run] + turn, seat] = matrices[matrix, row, channel]
    columns[bounds[run] + turn, seat] = channel * (kernel.squares * lanes // COLUMN_FLOATS)
    first_filters = (order * kernel.height).astype(np.uint16)
    entries = np.hstack([weights.reshape(-1, kernel.filters), columns.view(np.int32)])
    # Weights are loaded four at a time, which may reach into an entry after the last.
    return PackedPlaces(np.pad(entries, ((0, 1), (0, 0))).view(np.float32), bounds, first_filters)


def _bounds(entries: np.ndarray) -> np.ndarray:
    return running_total(entries.ravel()).astype(np.int32)
