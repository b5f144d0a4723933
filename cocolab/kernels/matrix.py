"""The generator of linear layers: dense, block and CSR, with filters across the lanes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Vectors
from cocolab.kernels.kernel import (
    BUSY_SUMS,
    Floats,
    Int32s,
    Int64s,
    Kernel,
    Place,
    Step,
    ceil_div,
    share_out,
)
from cocolab.storage import Storage
from cocolab.storage.rows import SparseRows, stack_filters


class MatrixArguments(NamedTuple):
    source: Place
    result: Place
    residual: Place
    has_residual: int
    clamp: Floats
    bias: Floats
    weights: Floats  # [entry, filter in its group]
    columns: Int32s  # each entry's column; a dense matrix needs none
    offset: Int64s  # each group's first entry
    samples: int
    features: int
    filters: int
    groups: int
    chunk_groups: int


@dataclass(frozen=True)
class Matrix(Kernel):
    """A group of filters is `vectors` vectors of `lanes`, taken for `samples` rows at a time."""

    Arguments = MatrixArguments

    lanes: int
    vectors: int
    samples: int
    dense: bool

    @property
    def height(self) -> int:
        return self.lanes * self.vectors

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_groups
        with (
            b.range(first, (first + args.chunk_groups).at_most(args.groups)) as group,
            b.range(0, (args.samples + (self.samples - 1)) // self.samples) as tile,
        ):
            sample = (tile * self.samples).at_most(args.samples - self.samples)
            for n, total in enumerate(self._sums(b, args, group, sample)):
                b.store(b.scratch + n * self.lanes, total)
            self._finish(b, args, group, sample)

    def _sums(self, b: Builder, args: Any, group: Int, sample: Int) -> Vectors:
        first, last = args.offset[group], args.offset[group + 1]
        rows = [args.source + (sample + n) * args.features for n in range(self.samples)]
        size = self.samples * self.vectors
        chains = max(1, BUSY_SUMS // size)  # a small tile adds up several entries side by side

        def add_entry(entry: Int, sums: Vectors) -> Vectors:
            column = entry - first if self.dense else args.columns[entry]
            own = args.weights + entry * self.height
            weights = [b.load(own + v * self.lanes, self.lanes) for v in range(self.vectors)]
            inputs = [b.splat(row[column], self.lanes) for row in rows]
            pairs = ((x, weight) for x in inputs for weight in weights)
            return [b.multiply_add(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

        def add_several(turn: Int, sums: Vectors) -> Vectors:
            start = first + turn * chains
            parts = (add_entry(start + c, sums[c * size : (c + 1) * size]) for c in range(chains))
            return [total for part in parts for total in part]

        turns = (last - first) // chains
        sums = b.loop(0, turns, [b.splat(0.0, self.lanes)] * size * chains, add_several)
        for n in range(size, size * chains):
            sums[n % size] = b.add(sums[n % size], sums[n])
        return b.loop(first + turns * chains, last, sums[:size], add_entry)

    def _finish(self, b: Builder, args: Any, group: Int, sample: Int) -> None:
        """One output at a time, because the last group may not be full."""
        first = group * self.height
        count = (args.filters - first).at_most(self.height)
        with b.range(0, self.samples) as row, b.range(0, count) as f:
            at = (sample + row) * args.filters + first + f
            total = b.add(b.scratch[row * self.height + f], args.bias[first + f])
            cases = [lambda: [total], lambda: [b.add(total, args.residual[at])]]
            (summed,) = b.switch(args.has_residual > 0, cases)
            args.result[at] = b.clamp(summed, args.clamp[0], args.clamp[1])


def matrix_step(
    storage: Storage,
    bias: np.ndarray,
    clamp: tuple[float, float],
    samples: int,
    places: tuple[Place, Place, Place | None],
    lanes: int,
    threads: int,
) -> Step:
    """`places` are those of the input, the result and the residual, all in plain layout."""
    filters, features = storage.shape
    if isinstance(storage, SparseRows):
        width = min(lanes, storage.height)
        kernel = Matrix(width, storage.height // width, min(samples, 4), dense=False)
        weights, index, offset = storage.weight, storage.index, storage.offset
    else:
        kernel = Matrix(lanes, min(2, ceil_div(filters, lanes)), min(samples, 4), dense=True)
        weights = stack_filters(storage.weight, kernel.height).transpose(0, 2, 1)
        index, offset = np.zeros(0), np.arange(len(weights) + 1) * features
    groups = len(offset) - 1
    chunks, chunk_groups = share_out(groups, samples * weights.size // groups // 2, threads)
    source, result, residual = places
    arguments = MatrixArguments(
        source=source,
        result=result,
        residual=residual or result,
        has_residual=residual is not None,
        clamp=np.array(clamp, np.float32),
        bias=bias,
        weights=weights,
        columns=index.astype(np.int32),
        offset=offset.astype(np.int64),
        samples=samples,
        features=features,
        filters=filters,
        groups=groups,
        chunk_groups=chunk_groups,
    )
    return Step(kernel, arguments, chunks, kernel.samples * kernel.height)
