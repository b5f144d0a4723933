"""The generator of lookups whose indices are computed, as an embedding's are.

The result is written a *row* at a time, which is a stretch of floats that are neighbours in the
data too. From row to row the data and each index move by their own strides, and each index then
moves the data further, along the axis that it picks from.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import I64, Builder, Int, Pointer
from cocolab.kernels.integers import Alarm, sound
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Places, Step, ceil_div, share_out

_PIECE_FLOATS = 2048  # about so many are copied before the strides are worked out again


class Index(NamedTuple):
    place: Place
    strides: Sequence[int]  # its own, for each axis of the result
    side: int  # of the axis that it picks from
    step: int  # the data's stride on that axis


class GatherArguments(NamedTuple):
    result: Place
    source: Place  # the data, unless it is the table
    table: Floats
    indices: Places
    picked: Int64s  # [index, its side and then its step]
    sides: Int64s
    strides: Int64s  # [axis, the data and then each index]
    floats: int  # in a row
    piece_rows: int
    line_pieces: int  # a line is the rows along the last of those axes
    pieces: int
    chunk_pieces: int


@dataclass(frozen=True)
class Gather(Kernel):
    Arguments = GatherArguments

    lanes: int
    axes: int
    indices: int
    is_constant: bool
    from_the_end: bool  # whether a negative index counts back

    def emit(self, b: Builder, args: Any) -> None:
        first, last = b.chunk * args.chunk_pieces, self.axes - 1
        rows, floats = args.sides[last], args.floats
        with b.range(first, (first + args.chunk_pieces).at_most(args.pieces)) as piece:
            line, start = piece // args.line_pieces, piece % args.line_pieces * args.piece_rows
            starts, rest = self._operands(b, args), line
            for axis in reversed(range(last)):
                starts = self._moved(args, starts, axis, rest % args.sides[axis])
                rest = rest // args.sides[axis]
            with b.range(start, (start + args.piece_rows).at_most(rows)) as row:
                source, *indices = self._moved(args, starts, last, row)
                for n, index in enumerate(indices):
                    source += self._checked(b, index, args.picked[2 * n]) * args.picked[2 * n + 1]
                self._copy(b, source, args.result + (line * rows + row) * floats, floats)

    def _operands(self, b: Builder, args: Any) -> list[Pointer]:
        indices = [b.in_arena(args.indices[n]) for n in range(self.indices)]
        return [args.table if self.is_constant else args.source, *indices]

    def _moved(self, args: Any, starts: list[Pointer], axis: int, by: Int) -> list[Pointer]:
        strides = args.strides + axis * len(starts)
        return [start + by * strides[n] for n, start in enumerate(starts)]

    def _checked(self, b: Builder, index: Pointer, side: Int) -> Int:
        """The position that an index names. For one outside the axis it is 0, with an alarm."""
        code = b.code
        position = Int(code, b.intrinsic("llvm.fptosi.sat.i64.f32", I64, [index[0]]))
        if self.from_the_end:
            position = Int(code, code.select(position < 0, (position + side).value, position.value))
        is_outside = code.icmp_unsigned(">=", position.value, side.value)
        sound(b, Alarm.INDEX, is_outside)
        return Int(code, code.select(is_outside, I64(0), position.value))

    def _copy(self, b: Builder, source: Pointer, result: Pointer, floats: Int) -> None:
        with b.range(0, (floats + (self.lanes - 1)) // self.lanes) as vector:
            at = (vector * self.lanes).at_most(floats - self.lanes)
            b.store(result + at, b.load(source + at, self.lanes))


def gather_step(
    data: Place | np.ndarray,
    strides: Sequence[int],
    indices: Sequence[Index],
    result: Place,
    shape: Sequence[int],
    lanes: int,
    threads: int,
    *,
    from_the_end: bool,
) -> Step:
    """`strides` are the data's, for each axis of the result. They are 0 where an index picks."""
    sides, table = _merged(shape, np.array([strides, *(x.strides for x in indices)], np.int64).T)
    has_rows = len(sides) > 1 and table[-1][0] == 1 and not table[-1][1:].any()
    floats = sides.pop() if has_rows else 1
    while lanes > floats:
        lanes //= 2
    piece_rows = min(sides[-1], ceil_div(_PIECE_FLOATS, floats))
    line_pieces = ceil_div(sides[-1], piece_rows)
    pieces = math.prod(sides[:-1]) * line_pieces
    chunks, chunk_pieces = share_out(pieces, piece_rows * (floats // lanes + 4), threads)
    arguments = GatherArguments(
        result=result,
        source=data if isinstance(data, Place) else result,
        table=np.zeros(0, np.float32) if isinstance(data, Place) else data,
        indices=[index.place for index in indices],
        picked=np.array([(index.side, index.step) for index in indices], np.int64),
        sides=np.array(sides, np.int64),
        strides=np.array(table, np.int64),
        floats=floats,
        piece_rows=piece_rows,
        line_pieces=line_pieces,
        pieces=pieces,
        chunk_pieces=chunk_pieces,
    )
    kernel = Gather(lanes, len(sides), len(indices), not isinstance(data, Place), from_the_end)
    return Step(kernel, arguments, chunks)


def _merged(shape: Sequence[int], strides: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
    """Join neighbouring axes wherever every operand walks them as one. At least one is left."""
    sides, table = [1], [np.zeros(strides.shape[1], np.int64)]
    for side, own in zip(shape, strides, strict=True):
        if side > 1 and (table[-1] == side * own).all():
            sides[-1], table[-1] = sides[-1] * side, own
        elif side > 1:
            sides.append(side)
            table.append(own)
    return sides, table
