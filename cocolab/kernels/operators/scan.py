"""The generator of scans, which walk an axis in order: running sums, argmax and argmin.

They also reduce integers and truths, since their sums are exact.

The source is `[block, position, cell]`, and each lane walks the positions of one cell.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from llvmlite import ir

from cocolab.kernels.builder import F32, Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.integers import in_any_lane, whole
from cocolab.kernels.kernel import Kernel, Place, Step, ceil_div, share_out
from cocolab.kernels.vectors import Lanes

# An exclusive sum leaves out each position's own term.
Kind = Literal["cumsum", "exclusive_cumsum", "sum", "argmax", "argmin", "max", "min", "any", "all"]
RUNNING: tuple[Kind, ...] = ("cumsum", "exclusive_cumsum")  # the others give one result for a walk

_SIDE_BY_SIDE = 4  # vectors, since each step waits for the one before


class ScanArguments(NamedTuple):
    source: Place
    result: Place
    positions: int
    cells: int
    first: int  # the position that the walk starts from
    direction: int
    block_vectors: int
    vectors: int
    chunk_vectors: int


@dataclass(frozen=True)
class Scan(Kernel):
    Arguments = ScanArguments

    kind: Kind
    lanes: int
    is_whole: bool  # whether its sums are integers
    glance: int  # so many positions are passed over at once, if none of them leads

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_vectors
        with b.range(first, (first + args.chunk_vectors).at_most(args.vectors)) as vector:
            block = vector // args.block_vectors
            # A vector that would overhang the cells moves back, and repeats a few results.
            cell = (vector % args.block_vectors * self.lanes).at_most(args.cells - self.lanes)
            start = block * args.positions * args.cells + cell
            source, result = args.source + start, args.result + block * args.cells + cell
            if self.kind in RUNNING:
                self._sum(b, args, source, args.result + start)
            elif self.kind == "sum":
                b.store(result, self._rounded(b, self._sum(b, args, source)))
            else:
                best, place = self._leader(b, args, source)
                b.store(result, place if self.kind in ("argmax", "argmin") else best)

    def _sum(
        self, b: Builder, args: Any, source: Pointer, running: Pointer | None = None
    ) -> Vector:
        """As in torch, the total is kept in float64."""
        doubles = ir.VectorType(ir.DoubleType(), self.lanes)

        def add(turn: Int, before: Vectors) -> Vectors:
            at = (args.first + turn * args.direction) * args.cells
            after = b.add(before[0], b.code.fpext(b.load(source + at, self.lanes), doubles))
            if running:
                b.store(
                    running + at, self._rounded(b, after if self.kind == "cumsum" else before[0])
                )
            return [after]

        return b.loop(0, args.positions, [doubles(None)], add)[0]

    def _rounded(self, b: Builder, total: Vector) -> Vector:
        floats = Lanes(b, b.code.fptrunc(total, ir.VectorType(F32, self.lanes)))
        return (whole(floats) if self.is_whole else floats).value

    def _leader(self, b: Builder, args: Any, source: Pointer) -> Vectors:
        """The first value that no other beats, and its position."""

        def read(at: Int, lanes: int) -> Lanes:
            x = Lanes(b, b.load(source + at, lanes))
            return x.equals(0.0).choose(0.0, 1.0) if self.kind in ("any", "all") else x

        def visit(turn: Int, known: Vectors) -> Vectors:
            position = args.first + turn * args.direction
            x = read(position * args.cells, self.lanes)
            here = Lanes(b, b.splat(b.code.sitofp(position.value, F32), self.lanes))
            best, place = (Lanes(b, each) for each in known)
            leads = self._beats(x, best)
            return [leads.choose(x, best).value, leads.choose(here, place).value]

        def glance(number: Int, known: Vectors) -> Vectors:
            start = (number * self.glance).at_most(args.positions - self.glance)
            best = b.splat(b.code.extract_element(known[0], ir.IntType(32)(0)), self.glance)
            leads = self._beats(read(start, self.glance), Lanes(b, best))
            cases = lambda: known, lambda: b.loop(start, start + self.glance, known, visit)
            return b.switch(in_any_lane(leads), cases)

        place = b.splat(b.code.sitofp(args.first.value, F32), self.lanes)
        known = [read(args.first * args.cells, self.lanes).value, place]
        if self.glance == 1:
            return b.loop(1, args.positions, known, visit)
        return b.loop(0, (args.positions + (self.glance - 1)) // self.glance, known, glance)

    def _beats(self, x: Lanes, best: Lanes) -> Lanes:
        """As in torch, NaN beats any number."""
        is_behind = x <= best if self.kind in ("argmax", "max", "any") else x >= best
        return ~(is_behind | best.is_nan())


def scan_step(
    kind: Kind,
    places: tuple[Place, Place],
    shape: tuple[int, int, int],
    lanes: int,
    threads: int,
    *,
    backwards: bool,
    is_whole: bool,
) -> Step:
    blocks, positions, cells = shape
    searches_a_row = kind not in (*RUNNING, "sum") and cells == 1 and not backwards
    glance = lanes if searches_a_row and positions >= lanes else 1
    lanes *= _SIDE_BY_SIDE if lanes > 1 else 1
    while lanes > cells:
        lanes //= 2
    block_vectors = ceil_div(cells, lanes)
    vectors, walk = blocks * block_vectors, (positions - 1, -1) if backwards else (0, 1)
    chunks, chunk_vectors = share_out(vectors, 6 * positions // glance, threads)
    sizes = block_vectors, vectors, chunk_vectors
    arguments = ScanArguments(*places, positions, cells, *walk, *sizes)
    return Step(Scan(kind, lanes, is_whole, glance), arguments, chunks)
