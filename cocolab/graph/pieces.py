"""The algebra of moving elements: where each is read, and where it is written.

A list of every element's two places would be larger than the tensor. But moves work on the axes
apart, so the list is an outer sum of a few short *factors*. Transposing a 2x3 matrix has two:

    read   0  3        read   0  1  2        Add any column of the first to any of the second,
    write  0  1        write  0  2  4        and you have one element's two places.

Where a move ties two axes together, their factors are multiplied out into one. So any move can be
written in this way, and the usual ones stay small.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from cocolab.graph.node import Shape

READ, WRITE = 0, 1  # the rows of a factor

Factor = np.ndarray
Offsets = Sequence[np.ndarray]  # for each axis, how far along each of its positions lies


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def offsets_of(shape: Shape) -> list[np.ndarray]:
    """The offsets of a tensor whose elements are numbered in order."""
    return [np.arange(side) * step for side, step in zip(shape, strides_of(shape), strict=True)]


def product(factors: Iterable[Factor]) -> Factor:
    """Multiply factors out. The last one changes quickest."""
    nothing = np.zeros((2, 1), np.int64)
    return reduce(lambda a, b: (a[:, :, None] + b[:, None, :]).reshape(2, -1), factors, nothing)


@dataclass(frozen=True, eq=False)
class Piece:
    """The elements that come from one source. No two are written to one place."""

    source: str
    start: Factor  # of one column: the places of the first element
    factors: tuple[Factor, ...]  # each counts from there, so its first column is zeros

    @classmethod
    def of(cls, source: str, *factors: Factor) -> "Piece":
        start = product(factor[:, :1] for factor in factors)
        return cls(source, start, tuple(f - f[:, :1] for f in factors if f.shape[1] > 1))

    @classmethod
    def between(cls, source: str, reads: Offsets, writes: Offsets) -> "Piece":
        return cls.of(source, *map(np.stack, zip(reads, writes, strict=True)))

    @classmethod
    def whole(cls, source: str, shape: Shape) -> "Piece":
        """All of a tensor, left where it is."""
        return cls.between(source, offsets_of(shape), offsets_of(shape))

    @classmethod
    def marked(cls, source: str, reads: np.ndarray, is_marked: np.ndarray) -> "Piece":
        """The marked elements of a result, given a tensor of where each is read."""
        shape, factors = reads.shape, []
        # An axis whose lines all step alike is a factor, and then only their starts are listed.
        for axis, writes in enumerate(offsets_of(shape)):
            if not (is_marked == is_marked.take([0], axis)).all():
                continue
            lines = np.moveaxis(reads, axis, -1)[is_marked.take(0, axis)]
            steps = lines - lines[:, :1]
            if (steps == steps[0]).all():
                factors.append(np.stack([steps[0], writes]))
                reads, is_marked = reads.take([0], axis), is_marked.take([0], axis)
        rest = np.stack([reads[is_marked], np.ravel_multi_index(is_marked.nonzero(), shape)])
        return cls.of(source, *factors, rest).by_axes(WRITE, shape)

    @property
    def size(self) -> int:
        return math.prod(factor.shape[1] for factor in self.factors)

    @property
    def shift(self) -> int | None:
        """How much further on each element is written than it is read, if all are alike."""
        are_alike = all(np.array_equal(*factor) for factor in self.factors)
        return int(self.start[WRITE, 0] - self.start[READ, 0]) if are_alike else None

    @property
    def backwards(self) -> "Piece":
        return Piece(self.source, self.start[::-1], tuple(f[::-1] for f in self.factors))

    def span(self, side: int) -> range:
        """From the first place that it reads or writes, to the last."""
        low, high = (sum(end(f[side]) for f in self.factors) for end in (np.min, np.max))
        return range(self.start[side, 0] + low, self.start[side, 0] + high + 1)

    def renumbered(self, side: int, shape: Shape, offsets: Offsets) -> "Piece":
        """The same, if the tensor on that side lay at these offsets, and not in order."""
        piece = self.by_axes(side, shape)
        for axis, own in enumerate(offsets):
            if len(own) > 2 and np.diff(own, 2).any():  # then two steps along it do not add up
                piece = piece._merged([axis in axes for axes in piece.axes(side, shape)])

        def moved(pairs: Factor) -> Factor:
            pairs = pairs.copy()
            pairs[side] = sum(map(np.take, offsets, _coordinates(pairs[side], shape)))
            return pairs

        start = moved(piece.start)
        factors = tuple(moved(piece.start + factor) - start for factor in piece.factors)
        return Piece(self.source, start, factors)

    def then(self, other: "Piece", shape: Shape) -> "Piece | None":
        """This move into a tensor of `shape`, and the other out of it. None if they do not meet."""
        first, second = self.by_axes(WRITE, shape), other.by_axes(READ, shape)
        writes = list(zip(first.factors, first.axes(WRITE, shape), strict=True))
        reads = list(zip(second.factors, second.axes(READ, shape), strict=True))
        apart = _coordinates(second.start[READ], shape) - _coordinates(first.start[WRITE], shape)
        gaps = apart[:, 0] * strides_of(shape)
        factors = [factor for factor, axes in reads if not axes]  # these repeat elements
        for group in _tied(len(shape), [axes for _, axes in writes + reads]):
            given, wanted = (
                product(factor for factor, axes in each if axes & group) for each in (writes, reads)
            )
            given = given[:, np.argsort(given[WRITE], kind="stable")]
            places = wanted[READ] + gaps[list(group)].sum()
            found = np.searchsorted(given[WRITE], places).clip(max=given.shape[1] - 1)
            if not (meet := given[WRITE, found] == places).any():
                return None
            factors.append(np.stack([given[READ, found[meet]], wanted[WRITE, meet]]))
        return Piece.of(self.source, np.stack([first.start[READ], second.start[WRITE]]), *factors)

    def by_axes(self, side: int, shape: Shape) -> "Piece":
        """The same elements, in factors whose steps along each axis add up, with no carry."""
        strides = sorted(set(strides_of(shape)) - {1, math.prod(shape)}, reverse=True)
        return reduce(lambda piece, stride: piece.cut_at(side, stride), strides, self)

    def axes(self, side: int, shape: Shape) -> list[set[int]]:
        """The axes along which each factor steps, once it is `by_axes`."""
        found = (_coordinates(self.start[side] + factor[side], shape) for factor in self.factors)
        return [set(np.flatnonzero(np.ptp(each, axis=1)).tolist()) for each in found]

    def cut_at(self, side: int, stride: int) -> "Piece":
        """The same elements, in factors whose remainders by `stride` add up, with no carry."""
        piece = self._split(side, stride)
        first = piece.start[side, 0] % stride
        steps = [(first + factor[side]) % stride - first for factor in piece.factors]
        low, high = (first + sum(end(each) for each in steps) for end in (np.min, np.max))
        if low >= 0 and high < stride:
            return piece
        return piece._merged([each.any() for each in steps])._split(side, stride)

    def _merged(self, chosen: Sequence[object]) -> "Piece":
        pairs = list(zip(self.factors, chosen, strict=True))
        merged = [product(f for f, is_in in pairs if is_in)] if any(chosen) else []
        return replace(self, factors=(*(f for f, is_in in pairs if not is_in), *merged))

    def _split(self, side: int, stride: int) -> "Piece":
        """Split each factor that can be, into its steps within a stride and those between."""
        factors: list[Factor] = []
        for factor in self.factors:
            lines = (self.start[side] + factor[side]) // stride
            length = np.count_nonzero(lines == lines[0])
            if 1 < length < len(lines) and len(lines) % length == 0:
                order = np.argsort(factor[side], kind="stable").reshape(-1, length)
                table = factor[:, order]
                within = table - table[:, :, :1]
                if (within == within[:, :1]).all() and not np.ptp(lines[order], axis=1).any():
                    factors += table[:, :, 0], within[:, 0]
                    continue
            factors.append(factor)
        is_unchanged = len(factors) == len(self.factors)
        return self if is_unchanged else self.of(self.source, self.start, *factors)


def _coordinates(places: np.ndarray, shape: Shape) -> np.ndarray:
    """A row for each axis."""
    strides, sides = (np.array(each, np.int64)[:, None] for each in (strides_of(shape), shape))
    return places // strides % sides


def _tied(rank: int, ties: Iterable[set[int]]) -> list[set[int]]:
    """Group the axes, so that those of each tie are together."""
    groups = [{axis} for axis in range(rank)]
    for tie in filter(None, ties):
        joined = set().union(*(group for group in groups if group & tie))
        groups = [group for group in groups if not group & tie] + [joined]
    return groups
