"""The generator that copies rows of plain tensors: for slices, transposes and embeddings."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import I64, Builder, Int, Pointer
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Step, share_out


class CopyArguments(NamedTuple):
    source: Place  # or the numbers of the table's rows
    result: Place
    table: Floats
    source_rows: Int64s  # where each row starts
    result_rows: Int64s
    floats: int  # in a row
    rows: int
    chunk_rows: int


@dataclass(frozen=True)
class Copy(Kernel):
    Arguments = CopyArguments

    lanes: int
    looks_up: bool

    def emit(self, b: Builder, args: Any) -> None:
        first, lanes = b.chunk * args.chunk_rows, self.lanes
        with b.range(first, (first + args.chunk_rows).at_most(args.rows)) as row:
            source, result = self._source(b, args, row), args.result + args.result_rows[row]
            with b.range(0, (args.floats + (lanes - 1)) // lanes) as vector:
                at = (vector * lanes).at_most(args.floats - lanes)
                b.store(result + at, b.load(source + at, lanes))

    def _source(self, b: Builder, args: Any, row: Int) -> Pointer:
        if not self.looks_up:
            return args.source + args.source_rows[row]
        return args.table + Int(b.code, b.code.fptosi(args.source[row], I64)) * args.floats


def lookup_step(
    table: np.ndarray, rows: int, places: tuple[Place, Place], lanes: int, threads: int
) -> Step:
    """The source holds row numbers, as floats, that have been checked."""
    floats, nothing = table.shape[1], np.zeros(0, np.int64)
    starts = np.arange(rows, dtype=np.int64) * floats
    return _step(places, table, nothing, starts, floats, lanes, threads)


def _step(
    places: tuple[Place, Place],
    table: np.ndarray,
    source_rows: np.ndarray,
    result_rows: np.ndarray,
    floats: int,
    lanes: int,
    threads: int,
) -> Step:
    while lanes > floats:
        lanes //= 2
    rows = len(result_rows)
    chunks, chunk_rows = share_out(rows, floats // lanes + 4, threads)
    arguments = CopyArguments(*places, table, source_rows, result_rows, floats, rows, chunk_rows)
    return Step(Copy(lanes, looks_up=table.size > 0), arguments, chunks)
