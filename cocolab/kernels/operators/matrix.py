"""The generator of linear layers on a few samples: dense, block and CSR."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from cocolab.kernels.builder import Builder, Int, Pointer
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, Step, UInt16s, share_out
from cocolab.kernels.operators.matrix_vector import Rows, RowSums, packed_rows
from cocolab.storage import Storage

_NO_STARTS, _NO_SCALES = np.zeros(0, np.int32), np.zeros(0, np.float32)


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
    starts: Int32s  # in int8, what takes the zero point back out of each filter's sum
    scales: Floats  # and the worth of a unit of that sum
    gains: Floats  # of each feature, where only the weights are codes
    samples: int
    features: int  # or in int8, words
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
            total = self.output(b, args, b.scratch + (row * height + f), first + f)
            cases = [lambda: [total], lambda: [b.add(total, args.residual[at])]]
            (summed,) = b.switch(args.has_residual > 0, cases)
            args.result[at] = b.clamp(summed, args.clamp[0], args.clamp[1])

    def output(self, b: Builder, args: Any, total: Pointer, f: Int) -> ir.Value:
        """What filter `f` gives, from the sum of its products."""
        return b.add(total[0], args.bias[f])


class Operands(NamedTuple):
    """All of a linear layer but its weight. The places are in plain layout."""

    source: Place
    result: Place
    residual: Place | None
    bias: np.ndarray
    clamp: tuple[float, float]
    samples: int


def matrix_step(storage: Storage, operands: Operands, lanes: int, threads: int) -> Step:
    sums = RowSums.of(storage, lanes)
    kernel = Matrix(sums.for_a_layer(operands.samples))
    return product_step(kernel, packed_rows(storage, sums), storage.shape[1], operands, threads)


def product_step(
    kernel: Matrix,
    rows: Rows,
    features: int,
    operands: Operands,
    threads: int,
    *,
    starts: np.ndarray = _NO_STARTS,
    scales: np.ndarray = _NO_SCALES,
    gains: np.ndarray = _NO_SCALES,
) -> Step:
    groups, samples = len(rows.offset) - 1, operands.samples
    chunks, chunk_groups = share_out(groups, samples * rows.weights.size // groups // 2, threads)
    arguments = MatrixArguments(
        source=operands.source,
        result=operands.result,
        residual=operands.residual or operands.result,
        has_residual=operands.residual is not None,
        clamp=np.array(operands.clamp, np.float32),
        bias=operands.bias,
        **rows._asdict(),
        starts=starts,
        scales=scales,
        gains=gains,
        samples=samples,
        features=features,
        filters=len(operands.bias),
        groups=groups,
        chunk_groups=chunk_groups,
    )
    return Step(kernel, arguments, chunks, kernel.sums.samples * kernel.sums.height)
