"""The generator that moves elements: from any layout to any other, through any chain of moves.

Its code depends on nothing but the target. Tables say where each block is read and written:

    for outer in a chunk's lines:      a plane, say
        for cell in cells:             for squares, the places of their vectors
            for inner in a run:        the places within the plane
                copy one element, or one vector, or one square of vectors, transposed
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.pieces import READ, WRITE, Piece
from cocolab.kernels.builder import Builder, Int, Pointer, Vectors
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, Places, Step, share_out
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.move_sections import Block, Section, fills_vectors, sections_of
from cocolab.kernels.vectors import transposed

Source = Stored | np.ndarray  # in the arena, or a constant

_CYCLES = {Block.ELEMENT: 2, Block.VECTOR: 4, Block.SQUARE: 100}


class Chunk(NamedTuple):
    """A row of the table of chunks. `outer`, `cells` and `inner` say where those tables start."""

    block: Any
    source: Any  # its number among the places; or past those, where it starts in the constants
    outer: Any
    cells: Any
    cell_count: Any
    inner: Any
    first_line: Any  # lines count the outer loop and the cells together
    last_line: Any
    run: Any


class MoveArguments(NamedTuple):
    result: Place
    places: Places
    place_count: int
    constants: Floats
    chunks: Int64s
    tables: Int64s  # outer and cells
    inner: Int32s


@dataclass(frozen=True)
class Move(Kernel):
    Arguments = MoveArguments

    lanes: int

    def emit(self, b: Builder, args: Any) -> None:
        fields = len(Chunk._fields)
        chunk = Chunk(*(args.chunks[b.chunk * fields + n] for n in range(fields)))
        wheres = [
            lambda: [(args.constants + (chunk.source - args.place_count)).address],
            lambda: [b.in_arena(args.places[chunk.source]).address],
        ]
        (address,) = b.switch(chunk.source < args.place_count, wheres)
        source = Pointer(b.code, address, args.result.element)
        blocks = list(Block) if self.lanes > 1 else [Block.ELEMENT]
        b.switch(chunk.block, [partial(self._lines, b, args, chunk, source, x) for x in blocks])

    def _lines(self, b: Builder, args: Any, chunk: Chunk, source: Pointer, block: Block) -> Vectors:
        with b.range(chunk.first_line, chunk.last_line) as line:
            number = line // chunk.cell_count if block is Block.SQUARE else line
            outer, inner = args.tables + (chunk.outer + 2 * number), args.inner + chunk.inner
            cell = args.tables + (chunk.cells + (line - number * chunk.cell_count) * 2 * self.lanes)
            reads, writes = source + outer[READ], args.result + outer[WRITE]

            def copy(n: Int, _: Vectors) -> Vectors:
                self._copy(b, block, cell, reads + inner[2 * n], writes + inner[2 * n + 1])
                return []

            b.unrolled(1 if block is Block.SQUARE else 4, 0, chunk.run, [], copy)
        return []

    def _copy(self, b: Builder, block: Block, cell: Pointer, read: Pointer, write: Pointer) -> None:
        lanes = self.lanes
        if block is Block.ELEMENT:
            write[0] = read[0]
        elif block is Block.VECTOR:
            b.store(write, b.load(read, lanes))
        else:
            turned = transposed(b, [b.load(read + cell[n], lanes) for n in range(lanes)])
            for n in reversed(range(lanes)):  # an idle lane has lane 0's place, so that goes last
                b.store(write + cell[lanes + n], turned[n])


def in_memory(piece: Piece, source: Layout, result: Layout) -> Piece:
    """Turn a piece's numbers of elements into their places in these layouts."""
    for side, layout in ((READ, source), (WRITE, result)):
        if layout.grid.lanes > 1:
            piece = piece.renumbered(side, layout.shape, layout.axis_offsets())
    return piece


def layout_of(source: Source) -> Layout:
    return source.layout if isinstance(source, Stored) else Layout.plain(source.shape)


def move_step(
    pieces: Sequence[Piece], sources: Mapping[str, Source], result: Stored, lanes: int, threads: int
) -> Step:
    """Copy the pieces. They count elements in order, whatever the layouts."""
    read = {piece.source: sources[piece.source] for piece in pieces}
    places = {name: x.place() for name, x in read.items() if isinstance(x, Stored)}
    numbers = {name: number for number, name in enumerate(places)}
    margin = np.zeros(lanes, np.float32)  # a vector's idle lanes may be read from beyond a source
    constants, tables, inner = _Table(np.float32), _Table(np.int64), _Table(np.int32)
    for name, source in read.items():
        if isinstance(source, np.ndarray):
            numbers[name] = len(places) + constants.add(margin, source, margin) + lanes
    chunks = []
    for piece in pieces:
        reads, writes = layout_of(read[piece.source]), result.layout
        whole = reads.grid.lanes > 1, fills_vectors(piece, writes)
        for section in sections_of(in_memory(piece, reads, writes), lanes, *whole):
            outer, cells = tables.add(section.outer.T), tables.add(section.cells)
            first = inner.add(section.inner.T)
            shared = section.block, numbers[piece.source], outer, cells, len(section.cells)
            chunks += [
                Chunk(*shared, first + 2 * start, *lines, stop - start)
                for lines, (start, stop) in _shares(section, threads)
            ]
    arguments = MoveArguments(
        result=result.place(),
        places=list(places.values()),
        place_count=len(places),
        constants=constants.joined(),
        chunks=np.array(chunks, np.int64),
        tables=tables.joined(),
        inner=inner.joined(),
    )
    return Step(Move(lanes), arguments, len(chunks))


def conversion_step(source: Stored, result: Stored, lanes: int, threads: int) -> Step:
    """Copy a picture into another layout."""
    return move_step([Piece.whole("", source.layout.shape)], {"": source}, result, lanes, threads)


def _shares(section: Section, threads: int) -> list[tuple[tuple[int, int], ...]]:
    """Each chunk's lines and its part of the inner run, which is cut only if lines are few."""
    lines, run = section.outer.shape[1] * len(section.cells), section.inner.shape[1]
    count, _ = share_out(lines * run, _CYCLES[section.block], threads)
    return list(product(_cut(lines, count), _cut(run, math.ceil(count / lines))))


def _cut(total: int, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(sorted({total * part // parts for part in range(parts + 1)})))


class _Table:
    """Arrays laid end to end."""

    def __init__(self, dtype: type) -> None:
        self._dtype, self._size = dtype, 0
        self._parts: list[np.ndarray] = [np.zeros(0, dtype)]

    def add(self, *arrays: np.ndarray) -> int:
        start = self._size
        self._parts += [array.ravel() for array in arrays]
        self._size += sum(array.size for array in arrays)
        return start

    def joined(self) -> np.ndarray:
        return np.concatenate(self._parts, dtype=self._dtype, casting="same_kind")
