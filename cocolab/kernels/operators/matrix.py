"""The generator of linear layers on a few samples: dense, block and CSR."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Step, UInt16s, share_out
from cocolab.kernels.operators.matrix_vector import RowSums, packed_rows
from cocolab.storage import Storage


class MatrixArguments(NamedTuple):
    source: Place
    result: Place
    residual: Place
    has_residual: int
    clamp: Floats
    bias: Floats
    weights: Floats  # these three: see `Rows`
    columns: UInt16s
    offset: Int64s
    samples: int
    features: int
    filters: int
    groups: int
    chunk_groups: int


@dataclass(frozen=True)
class Matrix(Kernel):
    Arguments = MatrixArguments

    sums: RowSums

    def emit(self, b: Builder, args: Any) -> None:
        first, samples = b.chunk * args.chunk_groups, self.sums.samples
        with (
            b.range(first, (first + args.chunk_groups).at_most(args.groups)) as group,
            b.range(0, (args.samples + (samples - 1)) // samples) as tile,
        ):
            sample = (tile * samples).at_most(args.samples - samples)
            inputs = [args.source + (sample + n) * args.features for n in range(samples)]
            places = [b.scratch + n * self.sums.height for n in range(samples)]
            self.sums.emit(b, args, group, inputs, places)
            self._finish(b, args, group, sample)

    def _finish(self, b: Builder, args: Any, group: Int, sample: Int) -> None:
        """One output at a time, because the last group may not be full."""
        height = self.sums.height
        first = group * height
        count = (args.filters - first).at_most(height)
        with b.range(0, self.sums.samples) as row, b.range(0, count) as f:
            at = (sample + row) * args.filters + first + f
            total = b.add(b.scratch[row * height + f], args.bias[first + f])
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
    sums = RowSums.of(storage, lanes)
    rows, sums = packed_rows(storage, sums), sums.for_samples(samples)
    groups = len(rows.offset) - 1
    chunks, chunk_groups = share_out(groups, samples * rows.weights.size // groups // 2, threads)
    source, result, residual = places
    arguments = MatrixArguments(
        source=source,
        result=result,
        residual=residual or result,
        has_residual=residual is not None,
        clamp=np.array(clamp, np.float32),
        bias=bias,
        **rows._asdict(),
        samples=samples,
        features=features,
        filters=filters,
        groups=groups,
        chunk_groups=chunk_groups,
    )
    return Step(Matrix(sums), arguments, chunks, sums.samples * sums.height)
