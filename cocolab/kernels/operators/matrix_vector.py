"""Products of a stored matrix with a few vectors, with its filters across the lanes.

A sparse group is narrower than a vector, so several of its entries lie side by side in one, and
are added together at the end. Linear and recurrent layers share this.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from cocolab.kernels.builder import F32, I8, I32, Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.kernel import BUSY_SUMS, LINE_FLOATS, ceil_div
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vectors import joined, split
from cocolab.storage import Dense, Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.rows import stack_filters

MOST_SAMPLES = 4
_TURN_VECTORS = 4  # a sparse group is filled up to whole turns of its loop
_MOST_ABREAST = 4  # entries; joining more costs more than it saves
_SHORT_COLUMNS = 2**16
_LARGE_BYTES, _BYTES_AHEAD = 2**21, 4096


class Rows(NamedTuple):
    """A matrix as the kernels read it. Their arguments have these fields."""

    weights: np.ndarray  # [entry, filter in its group]
    columns: np.ndarray  # each entry's column; a dense matrix needs none
    offset: np.ndarray  # each group's first entry


@dataclass(frozen=True)
class RowSums:
    """Sums a group of `height` filters for `samples` vectors at a time."""

    lanes: int
    height: int
    dense: bool
    wide: bool  # a column's number takes 32 bits, and not 16
    samples: int = 1
    is_long: bool = False  # see `summed`
    is_large: bool = False  # its weights come from beyond the second cache

    @classmethod
    def of(cls, storage: Storage, lanes: int) -> Self:
        filters, columns = storage.shape
        is_long = columns > _TURN_VECTORS * LONGEST_PLAIN_SUM
        sizes = {"is_long": is_long, "is_large": storage.weight.nbytes >= _LARGE_BYTES}
        if not isinstance(storage, Dense):
            lanes, wide = min(lanes, _MOST_ABREAST * storage.height), columns > _SHORT_COLUMNS
            return cls(lanes, storage.height, dense=False, wide=wide, **sizes)
        height = lanes * min(2, ceil_div(filters, lanes))
        return cls(lanes, height, dense=True, wide=False, **sizes)

    def for_samples(self, samples: int) -> Self:
        return replace(self, samples=min(samples, MOST_SAMPLES))

    def for_a_layer(self, samples: int) -> Self:
        """However small a linear layer is, the others have pushed it out of the near caches."""
        return replace(self.for_samples(samples), is_large=True)

    @property
    def abreast(self) -> int:
        """Entries in a vector."""
        return max(1, self.lanes // self.height)

    @property
    def vectors(self) -> int:
        """For an entry."""
        return max(1, self.height // self.lanes)

    def emit(
        self, b: Builder, args: Any, group: Int, inputs: list[Pointer], places: list[Pointer]
    ) -> None:
        """Store the group's sums for each of the inputs at its place."""
        first, last = args.offset[group], args.offset[group + 1]
        size = self.samples * self.vectors
        # A small tile keeps several sums for each output, so that none is waited for.
        chains = max(1, (BUSY_SUMS if self.dense else _TURN_VECTORS) // size)
        columns = replace(args.columns, element=I32) if self.wide else args.columns

        def add_vector(entry: Int, sums: Vectors) -> Vectors:
            starts = (entry * self.height + v * self.lanes for v in range(self.vectors))
            weights = [self.weights(b, args.weights, start) for start in starts]
            at = [entry - first] if self.dense else b.load_each(columns + entry, self.abreast)
            width = self.lanes // self.abreast
            values = [joined(b, [self.input(b, args, x, c, width) for c in at]) for x in inputs]
            pairs = ((x, weight) for x in values for weight in weights)
            return [self.multiply_add(b, *pair, to) for pair, to in zip(pairs, sums, strict=True)]

        def add_several(turn: Int, sums: Vectors) -> Vectors:
            entry = first + turn * (chains * self.abreast)
            if self.is_large:
                self._prefetch(b, args, entry, chains * self.abreast)
            own = (sums[c * size : (c + 1) * size] for c in range(chains))
            parts = (add_vector(entry + c * self.abreast, part) for c, part in enumerate(own))
            return [total for part in parts for total in part]

        turns = (last - first) // (chains * self.abreast)
        zeros = [self.zeros(b)] * size * chains
        sums = summed(b, 0, turns, zeros, add_several, is_long=self.is_long)
        sums = [reduce(partial(self.add, b), sums[n::size]) for n in range(size)]
        if self.dense:
            sums = b.loop(first + turns * chains, last, sums, add_vector)
        for n, total in enumerate(sums):
            sample, vector = divmod(n, self.vectors)
            b.store(places[sample] + vector * self.lanes, self._folded(b, total))

    def _prefetch(self, b: Builder, args: Any, first: Int, entries: int) -> None:
        """Ask for later weights. The processor by itself does not look far enough ahead."""
        size = self.height * self.weight_bytes
        start = replace(args.weights, element=I8) + (first * size + _BYTES_AHEAD)
        b.prefetch(replace(start, element=F32), entries * size // 4)

    def _folded(self, b: Builder, total: Vector) -> Vector:
        while total.type.count > self.height:
            total = self.add(b, *split(b, total, 2))
        return total

    # The arithmetic, which int8 replaces

    @property
    def weight_bytes(self) -> int:
        return 4

    def zeros(self, b: Builder) -> Vector:
        return b.splat(0.0, self.lanes)

    def input(self, b: Builder, args: Any, row: Pointer, column: Int, lanes: int) -> Vector:
        return b.splat(row[column], lanes)

    def weights(self, b: Builder, table: Pointer, at: Int) -> Vector:
        return b.load(table + at, self.lanes)

    def multiply_add(self, b: Builder, inputs: Vector, weights: Vector, total: Vector) -> Vector:
        return b.multiply_add(inputs, weights, total)

    def add(self, b: Builder, total: Vector, other: Vector) -> Vector:
        return b.add(total, other)


@once_for_each_weight
def packed_rows(storage: Storage, sums: RowSums) -> Rows:
    if isinstance(storage, Dense):
        weights = stack_filters(storage.weight, sums.height).transpose(0, 2, 1)
        offset = np.arange(len(weights) + 1, dtype=np.int64) * storage.shape[1]
        return Rows(on_a_line(weights), np.zeros(0, np.uint16), offset)
    entries = storage.entries()
    groups = entries.first_filters[entries.rows] // storage.height
    order = np.argsort(groups, kind="stable")  # a format may have reordered its rows
    weights, columns = entries.weights.take(order, axis=0), entries.columns[order]
    counts = np.bincount(groups, minlength=len(entries.first_filters))
    spare = -counts % (sums.abreast * _TURN_VECTORS)
    # The filling is zeros in the group's last column, so it reads nothing new.
    ends = np.repeat(running_total(counts)[1:], spare)
    columns = np.insert(columns, ends, columns[ends - 1])
    return Rows(
        on_a_line(np.insert(weights, ends, 0, axis=0)),
        columns.astype(np.int32 if sums.wide else np.uint16).view(np.uint16),
        running_total(counts + spare),
    )


def on_a_line(weights: np.ndarray) -> np.ndarray:
    """A plan may read them where they lie, and a vector that straddles cache lines is two loads."""
    line = 4 * LINE_FLOATS // weights.itemsize
    room = np.empty(weights.size + line, weights.dtype)
    start = -(room.ctypes.data // room.itemsize) % line
    placed = room[start : start + weights.size].reshape(weights.shape)
    placed[...] = weights
    return placed
