"""Finds the largest blocks in which a piece can be copied, and an order that suits the caches.

A vector can be copied if its lanes are neighbours both where it is read and where it is written.
If they are neighbours on one side only, and another axis runs on the other, a square of vectors
is transposed in registers. Whatever is left goes element by element.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cocolab.graph.pieces import READ, WRITE, Factor, Piece, product
from cocolab.kernels.layout import Layout

_LONG_RUN, _LONGEST_RUN = 512, 4096  # for the inner loop, whose table should stay in the cache
_FURTHEST = 2**31  # of its offsets
_ONE_CELL = np.zeros((1, 0), np.int64)


class Block(IntEnum):
    ELEMENT, VECTOR, SQUARE = range(3)


class Section(NamedTuple):
    block: Block
    outer: Factor
    cells: np.ndarray  # for each square: where its vectors are read, and then where written
    inner: Factor


class _Vectors(NamedTuple):
    """A piece as vectors that are written whole. The `others` step from these to the rest."""

    pairs: Factor  # the elements' places
    members: np.ndarray  # [vector, lane]: its column of `pairs`, or -1 for an idle lane
    others: list[Factor]

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each lane is read, with an idle one as the first that is not; where each starts."""
        first = (self.members >= 0).argmax(axis=1)
        busy = np.take_along_axis(self.members, first[:, None], axis=1)
        reads = self.pairs[READ, np.where(self.members < 0, busy, self.members)]
        return reads, self.pairs[WRITE, busy[:, 0]] - first

    def left_over(self, taken: np.ndarray) -> Factor | None:
        """The elements that these vectors leave, or None if that is most of them."""
        members = self.members[taken]
        left = np.delete(self.pairs, members[members >= 0], axis=1)
        return left if 2 * left.size <= self.pairs.size else None


def fills_vectors(piece: Piece, result: Layout) -> bool:
    """Whether the result is in tiles, and the piece has all the pixels of each plane that it meets.

    Then a lane that it does not write lies beyond the picture, and may hold anything.
    """
    samples, _, height, width = result.shape
    if result.grid.lanes == 1 or result.grid.samples > 1:
        return False
    shape = samples * result.shape[1], height * width
    piece = piece.by_axes(WRITE, shape)
    steps = zip(piece.factors, piece.axes(WRITE, shape), strict=True)
    planes = product(factor for factor, axes in steps if 0 in axes)
    count = len(np.unique((piece.start[WRITE] + planes[WRITE]) // shape[1]))
    return piece.size == count * shape[1]


def sections_of(piece: Piece, lanes: int, reads_tiles: bool, fills: bool) -> list[Section]:
    """The piece is in places of memory. With `fills`, it may write its vectors' idle lanes."""
    found = None
    if lanes > 1:
        written = _in_tiles(piece, lanes) if fills else _in_runs(piece, lanes)
        found = _as_vectors(written) or _as_squares(written, backwards=False)
    if not found and reads_tiles:
        found = _as_squares(_in_tiles(piece.backwards, lanes), backwards=True)
    return found or _nested(Block.ELEMENT, piece.start, *piece.factors)


def _in_tiles(piece: Piece, lanes: int) -> _Vectors:
    piece = piece.cut_at(WRITE, lanes)
    across = [factor for factor in piece.factors if (factor[WRITE] % lanes).any()]
    pairs = piece.start + product(across)
    starts, vector = np.unique(pairs[WRITE] // lanes, return_inverse=True)
    members = np.full((len(starts), lanes), -1)
    members[vector, pairs[WRITE] % lanes] = np.arange(pairs.shape[1])
    return _Vectors(pairs, members, [f for f in piece.factors if not (f[WRITE] % lanes).any()])


def _in_runs(piece: Piece, lanes: int) -> _Vectors:
    """Multiply out the factors of the shortest steps, until neighbours fill vectors."""
    others = sorted(piece.factors, key=lambda factor: _step(factor[WRITE]))
    pairs, members = piece.start, np.zeros((0, lanes), np.int64)
    while others and not members.size and _step(others[0][WRITE]) <= lanes:
        pairs = product([others.pop(0), pairs])
        members = _windows(pairs[WRITE], lanes)
    return _Vectors(pairs, members, others)


def _windows(places: np.ndarray, lanes: int) -> np.ndarray:
    """Cover each run of neighbours that is long enough. Its last window overlaps the one before."""
    order = np.argsort(places, kind="stable")
    edges = np.flatnonzero(np.diff(places[order], prepend=-np.inf, append=np.inf) != 1)
    first, last = (np.repeat(ends, np.diff(edges)) for ends in (edges[:-1], edges[1:] - lanes))
    position = np.arange(len(places))
    is_start = ((position - first) % lanes == 0) & (last >= first)
    return order[np.minimum(position, last)[is_start, None] + np.arange(lanes)]


def _as_vectors(vectors: _Vectors) -> list[Section] | None:
    (reads, writes), is_idle = vectors.places(), vectors.members < 0
    starts = reads - np.arange(reads.shape[1])
    start = np.take_along_axis(starts, is_idle.argmin(axis=1)[:, None], axis=1)
    taken = ((starts == start) | is_idle).all(axis=1)
    if (left := vectors.left_over(taken)) is None:
        return None
    whole = np.stack([start[taken, 0], writes[taken]])
    rest = _nested(Block.ELEMENT, left, *vectors.others)
    return _nested(Block.VECTOR, whole, *vectors.others) + rest


def _as_squares(vectors: _Vectors, *, backwards: bool) -> list[Section] | None:
    """`backwards` says that the vectors are of the reversed piece, so that they are read whole."""
    lanes, (reads, writes) = vectors.members.shape[1], vectors.places()
    taken = (vectors.members[:, 0] >= 0) | (not backwards)
    if (left := vectors.left_over(taken)) is None:
        return None
    turn = slice(None, None, -1 if backwards else 1)
    for number, along in enumerate(vectors.others):
        windows = _windows(along[READ], lanes)
        steps = along[WRITE, windows] - along[WRITE, windows[:, :1]]
        if len(np.unique(windows)) < along.shape[1] or (steps != steps[0]).any():
            continue
        cells = np.hstack([reads[taken], writes[taken, None] + steps[0]][turn])
        inner, outer = along[turn, windows[:, 0]], [f[turn] for f in vectors.others]
        rest = _nested(Block.ELEMENT, left[turn], *outer)
        del outer[number]
        if np.abs(inner).max() >= _FURTHEST:
            inner, outer = product([]), [*outer, inner]
        return [Section(Block.SQUARE, _in_order(outer), cells, inner), *rest]
    return None


def _nested(block: Block, *factors: Factor) -> list[Section]:
    """The inner loop gets the shortest steps on either side, so it uses up the lines it touches."""
    if not all(factor.size for factor in factors):
        return []
    piece = Piece.of("", *factors)
    inner, outer = product([]), [piece.start]
    for factor in sorted(piece.factors, key=lambda factor: min(map(_step, factor))):
        length, reach = inner.shape[1], np.abs(inner).max() + np.abs(factor).max()
        fits = length < _LONG_RUN and (length < 8 or length * factor.shape[1] <= _LONGEST_RUN)
        if fits and reach < _FURTHEST:
            inner = product([factor, inner])
        else:
            outer.append(factor)
    return [Section(block, _in_order(outer), _ONE_CELL, _in_order([inner]))]


def _step(places: np.ndarray) -> int:
    """The least distance between two of them."""
    return int(np.diff(np.sort(places)).min())


def _in_order(factors: list[Factor]) -> Factor:
    pairs = product(factors)
    return pairs[:, np.argsort(pairs[WRITE], kind="stable")]
