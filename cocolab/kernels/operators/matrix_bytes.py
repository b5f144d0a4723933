"""Linear layers on a few samples, whose weights are int8 though their inputs stay floats.

Such a layer waits for its weights, so it reads them as codes and widens them as it goes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from cocolab.kernels.builder import F32, I8, Builder, Int, Pointer, Vector
from cocolab.kernels.kernel import Step
from cocolab.kernels.operators.matrix import Matrix, Operands, product_step
from cocolab.kernels.operators.matrix_vector import Rows, RowSums, packed_rows
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.integers import exact_filters, with_gains


@dataclass(frozen=True)
class ByteSums(RowSums):
    @property
    def weight_bytes(self) -> int:
        return 1

    def input(self, b: Builder, args: Any, row: Pointer, column: Int, lanes: int) -> Vector:
        return b.code.fmul(b.splat(row[column], lanes), b.splat(args.gains[column], lanes))

    def weights(self, b: Builder, table: Pointer, at: Int) -> Vector:
        codes = b.load(replace(table, element=I8) + at, self.lanes)
        return b.code.sitofp(codes, ir.VectorType(F32, self.lanes))


@dataclass(frozen=True)
class ByteMatrix(Matrix):
    def output(self, b: Builder, args: Any, total: Pointer, f: Int) -> ir.Value:
        return b.intrinsic("llvm.fmuladd.f32", F32, [total[0], args.scales[f], args.bias[f]])


@once_for_each_weight
def _packed(
    storage: Storage, gains: tuple[float, ...], lanes: int
) -> tuple[ByteSums, Rows, np.ndarray] | None:
    if (exact := exact_filters(with_gains(storage.to_dense(), gains), (1,))) is None:
        return None
    codes, scales = exact
    matrix = type(storage).from_dense(codes)
    sums = ByteSums.of(matrix, lanes)
    rows = packed_rows(matrix, sums)
    return sums, rows._replace(weights=rows.weights.ravel().view(np.float32)), scales.ravel()


def byte_matrix_step(
    storage: Storage, operands: Operands, gains: tuple[float, ...], lanes: int, threads: int
) -> Step | None:
    """Give no step unless the weights are codes already, for inputs with these gains."""
    if (packed := _packed(storage, gains, lanes)) is None:
        return None
    (sums, rows, scales), features = packed, storage.shape[1]
    factors = {"scales": scales, "gains": np.full(features, gains or 1, np.float32)}
    kernel = ByteMatrix(sums.for_a_layer(operands.samples))
    return product_step(kernel, rows, features, operands, threads, **factors)
