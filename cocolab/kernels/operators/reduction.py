"""The generator of reductions: sums, products and extremes over any axes, in any layout.

Memory is seen as axes with strides. The *kept* axes lead from one output vector to the next, and
the *reduced* axes from term to term. If a reduced axis also runs across the lanes, those are folded
together at the end. A pool along an axis is the same, with a span of that axis for each output.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from cocolab.graph.node import Shape
from cocolab.graph.windows import Spans
from cocolab.kernels.builder import I32, Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.kernel import (
    Buffer,
    Floats,
    Int32s,
    Int64s,
    Kernel,
    Place,
    Step,
    ceil_div,
    share_out,
)
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vector_math import FUNCTIONS
from cocolab.kernels.vectors import Lanes

# For each kind: the function that joins two terms, and the term that changes nothing.
_KINDS = {
    "sum": ("add", 0.0),
    "prod": ("mul", 1.0),
    "max": ("maximum", -math.inf),
    "min": ("minimum", math.inf),
}
_SIDE_BY_SIDE = 4  # totals, so that no term waits for the one before
_WORTH_SEVERAL_TOTALS = 16  # terms
# So few outputs cannot occupy the threads. Their terms are cut into parts of at least this size.
_FEW_OUTPUTS, _PART_FLOATS, _MOST_PARTS = 8, 2**15, 32


class Kept(NamedTuple):
    side: int
    stride: int
    result_stride: int
    step: int = 1  # floats, along a run. A step that would overhang it moves back

    @property
    def turns(self) -> int:
        return ceil_div(self.side, self.step)


class Reduced(NamedTuple):
    side: int
    stride: int
    limits: np.ndarray | None = None  # how many of its terms each lane has, if some lack any


@dataclass(frozen=True)
class Walk:
    """How a reduction goes through memory, with vectors of `lanes` floats."""

    lanes: int
    kept: list[Kept]
    reduced: list[Reduced]
    folds: tuple[int, ...] = ()  # the distances between lanes that belong to one output
    lane_stride: int = 0  # between a vector's outputs in the result, or 0 to store it whole
    # The part of the first reduced axis that each position along one kept axis takes.
    spans: Spans | None = None
    spanned_by: int | None = None


class ReduceArguments(NamedTuple):
    source: Place
    result: Place
    kept: Int64s  # for each axis: its turns, step, last position and two strides
    reduced: Int64s  # for each axis: its side and stride
    limits: Int32s  # [reduced axis, lane]
    spans: Int64s  # the start and the count of each
    span_step: int
    divisors: Floats  # for each span
    lane_stride: int
    outputs: int
    chunk_outputs: int


@dataclass(frozen=True)
class Reduce(Kernel):
    Arguments = ReduceArguments

    kind: str
    lanes: int
    kept: int
    spanned_by: int | None
    is_masked: tuple[bool, ...]  # for each reduced axis
    is_long: tuple[bool, ...]  # likewise; see `summed`
    totals: int  # along the last
    folds: tuple[int, ...]
    scatters: bool

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_outputs
        stop = (first + args.chunk_outputs).at_most(args.outputs)
        *outer, inner = ([args.kept[5 * axis + n] for n in range(5)] for axis in range(self.kept))
        reduced = [
            _Terms(0, args.reduced[2 * axis], args.reduced[2 * axis + 1], limits)
            for axis, is_masked in enumerate(self.is_masked)
            for limits in [
                b.load(args.limits + axis * self.lanes, self.lanes) if is_masked else None
            ]
        ]
        # Division is slow, so only a line of outputs starts with it.
        with b.range(first // inner[0], (stop - 1) // inner[0] + 1) as line:
            done, places, indices = line * inner[0], (args.source, args.result), list[Int]()
            for axis in reversed(outer):
                line, index = (
                    (line, line) if axis is outer[0] else (line // axis[0], line % axis[0])
                )
                places, indices = _moved(places, index, *axis[1:]), [index, *indices]
            with b.range(first - first.at_most(done), (stop - done).at_most(inner[0])) as index:
                source, result = _moved(places, index, *inner[1:])
                span = 0 if self.spanned_by is None else [*indices, index][self.spanned_by]
                if self.spanned_by is not None:
                    start, (_, _, stride, limits) = args.spans[2 * span], reduced[0]
                    source, count = source + start * stride, args.spans[2 * span + 1]
                    reduced[0] = _Terms(start, count, stride * args.span_step, limits)
                self._store(b, args, result, self._total(b, source, reduced), span)

    def _total(self, b: Builder, source: Pointer, axes: list["_Terms"]) -> Vector:
        if not axes:
            return b.load(source, self.lanes)
        (start, count, stride, limits), *inner = axes
        neutral = b.splat(_KINDS[self.kind][1], self.lanes)

        def take(n: Int, totals: Vectors) -> Vectors:
            term = self._total(b, source + n * stride, inner)
            if limits is not None:
                term = b.code.select(_is_below(b, n + start, limits), term, neutral)
            return [*totals[1:], self._joined(b, totals[0], term)]

        totals = [neutral] * (1 if inner else self.totals)
        totals = summed(b, 0, count, totals, take, is_long=self.is_long[-len(axes)])
        return reduce(lambda x, y: self._joined(b, x, y), totals)

    def _joined(self, b: Builder, x: Vector, y: Vector) -> Vector:
        return FUNCTIONS[_KINDS[self.kind][0]](Lanes(b, x), Lanes(b, y)).value

    def _store(
        self, b: Builder, args: Any, result: Pointer, total: Vector, span: Int | int
    ) -> None:
        for distance in self.folds:
            total = self._joined(b, total, b.shuffle(total, np.arange(self.lanes) ^ distance))
        if self.scatters:
            total = b.shuffle(total, np.arange(0, self.lanes, 2 ** len(self.folds)))
        if self.kind == "sum":
            total = b.code.fdiv(total, b.splat(args.divisors[span], total.type.count))
        if not self.scatters:
            b.store(result, total)
            return
        for n in range(total.type.count):
            result[args.lane_stride * n] = b.code.extract_element(total, I32(n))


class _Terms(NamedTuple):
    """A reduced axis, or a span of it, in registers."""

    start: Int | int
    number: Int
    stride: Int
    limits: Vector | None


def _moved(
    places: tuple[Pointer, Pointer], index: Int, step: Int, last: Int, *strides: Int
) -> tuple[Pointer, Pointer]:
    """The source and the result, so far along a kept axis."""
    position = (index * step).at_most(last)
    return places[0] + position * strides[0], places[1] + position * strides[1]


def _is_below(b: Builder, index: Int, limits: Vector) -> ir.Value:
    first = b.code.insert_element(limits, b.code.trunc(index.value, I32), I32(0))
    return b.code.icmp_signed("<", b.shuffle(first, np.zeros(limits.type.count, int)), limits)


def on_plain(shape: Shape, axes: Collection[int], lanes: int) -> Walk:
    """The walk from a plain tensor to a plain result. Neighbouring axes of one sort become one."""
    longer = [axis for axis, side in enumerate(shape) if side > 1]
    kept, reduced, stride, result_stride = list[Kept](), list[Reduced](), 1, 1
    for is_reduced, group in groupby(reversed(longer), key=lambda axis: axis in axes):
        side = math.prod(shape[axis] for axis in group)
        if is_reduced:
            reduced.insert(0, Reduced(side, stride))
        else:
            kept.insert(0, Kept(side, stride, result_stride))
            result_stride *= side
        stride *= side
    if not reduced or reduced[-1].stride > 1:
        return _along_a_run(kept or [Kept(1, 1, 1)], reduced, lanes)
    # The lanes share a row of terms. Its last vector may read beyond it, as the arena allows.
    row = reduced.pop().side
    lanes = min(lanes, 1 << (row - 1).bit_length())
    limits = (row + lanes - 1 - np.arange(lanes)) // lanes
    reduced.append(Reduced(ceil_div(row, lanes), lanes, limits if row % lanes else None))
    return Walk(lanes, kept, reduced, _distances(1, lanes), lane_stride=1)


def on_tiles(source: Layout, axes: Collection[int], lanes: int) -> tuple[Walk, Layout]:
    """The walk over a picture in tiles, and its result's layout: tiles, or plain for one pixel.

    Samples that share their vectors cannot be among the axes.
    """
    shape = tuple(1 if axis in axes else side for axis, side in enumerate(source.shape))
    grid, is_a_pixel = source.grid, shape[2:] == (1, 1)
    axes = {*axes, 2, 3} if is_a_pixel else axes
    rows, cols = (1 if 2 + n in axes else side for n, side in enumerate(source.tile))
    result = Layout.plain(shape) if is_a_pixel else Layout(shape, grid, (rows, cols))
    slice_stride = result.slice_stride * (grid.samples if is_a_pixel else 1)
    every = [
        Kept(source.slices, source.slice_stride, slice_stride),
        Kept(source.shape[1], source.channel_stride, result.channel_stride),
        Kept(source.tile[0], source.row_stride, result.row_stride),
        Kept(source.tile[1], lanes, lanes),
    ]
    kept = [own for axis, own in enumerate(every) if axis not in axes]
    reduced = [Reduced(*every[axis][:2], _limits(source, axis)) for axis in sorted(axes)]
    if 2 not in axes and 3 not in axes:  # then a whole plane is one run
        run = Kept(rows * source.row_stride, 1, 1)
        return _along_a_run([*kept[:-2], run], reduced, lanes), result
    across = _distances(1, grid.cols) if 3 in axes else ()
    down = _distances(grid.cols, grid.rows) if 2 in axes else ()
    if {2, 3} <= {*axes} and all(axis.limits is None for axis in reduced):  # one loop will do
        reduced[-2:] = [Reduced(math.prod(source.tile), lanes)]
    return Walk(lanes, kept, reduced, down + across, shape[1] if is_a_pixel else 0), result


def along_an_axis(shape: Shape, axis: int, spans: Spans, lanes: int) -> Walk:
    """The walk of a pool along one axis of a plain tensor."""
    side, outputs, run = shape[axis], len(spans.start), math.prod(shape[axis + 1 :])
    kept = [Kept(math.prod(shape[:axis]), side * run, outputs * run), Kept(outputs, 0, run)]
    reduced = [Reduced(side, run)]
    walk = _along_a_run([*kept, Kept(run, 1, 1)], reduced, lanes)
    # The last kept axis is the innermost loop, which should be a long one.
    return replace(walk, kept=walk.kept[: 2 + (run > walk.lanes)], spans=spans, spanned_by=1)


def _along_a_run(kept: list[Kept], reduced: list[Reduced], lanes: int) -> Walk:
    """Each lane has an output of its own. The last kept axis is of neighbouring floats."""
    widest = lanes * _SIDE_BY_SIDE if lanes > 1 else 1
    lanes = min(widest, 1 << kept[-1].side.bit_length() - 1)
    return Walk(lanes, [*kept[:-1], kept[-1]._replace(step=lanes)], reduced)


def _limits(layout: Layout, axis: int) -> np.ndarray | None:
    """How many rows (axis 2) or columns of each lane's tile are inside the picture."""
    if axis < 2:
        return None
    tile = np.unravel_index(np.arange(layout.grid.lanes), layout.grid)[axis - 1]
    limits = layout.shape[axis] - tile * layout.tile[axis - 2]
    return limits if limits.min() < layout.tile[axis - 2] else None


def _distances(stride: int, count: int) -> tuple[int, ...]:
    """The folds that join `count` lanes, which lie `stride` apart."""
    return tuple(stride << power for power in reversed(range(count.bit_length() - 1)))


def reduction_steps(
    kind: str, walk: Walk, source: Stored, result: Stored, threads: int, divisor: float = 1
) -> list[Step]:
    """A sum is divided by `divisor`, or by those of the walk's spans."""
    terms = math.prod(axis.side for axis in walk.reduced)
    outputs = math.prod(axis.turns for axis in walk.kept)
    side = walk.reduced[0].side if walk.reduced else 1
    # How a sum is cut shows in its last bits, so the number of threads has no say.
    parts = min(side, _MOST_PARTS, terms * walk.lanes // _PART_FLOATS)
    if walk.spans or outputs >= _FEW_OUTPUTS or parts < 2:
        return [_step(kind, walk, source.place(), result.place(), divisor, threads)]
    floats = result.layout.slices * result.layout.slice_stride
    edges, partial = np.arange(parts + 1) * side // parts, Place(Buffer(parts * floats))
    spans, kept = Spans(edges[:-1], edges[1:], np.ones(parts)), [Kept(parts, 0, floats), *walk.kept]
    in_parts = replace(walk, kept=kept, spans=spans, spanned_by=0)
    return [
        _step(kind, in_parts, source.place(), partial, 1, threads),
        _step(kind, on_plain((parts, floats), [0], 1), partial, result.place(), divisor, threads),
    ]


def _step(
    kind: str, walk: Walk, source: Place, result: Place, divisor: float, threads: int
) -> Step:
    kept, reduced, spans = walk.kept or [Kept(1, 0, 0)], walk.reduced, walk.spans
    longest = [axis.side for axis in reduced]
    if spans:
        longest[0] = int(spans.counts.max())
    outputs = math.prod(axis.turns for axis in kept)
    work = 2 * math.prod(longest) * ceil_div(walk.lanes, 16) + 10
    chunks, chunk_outputs = share_out(outputs, work, threads)
    limits = [np.zeros(walk.lanes) if axis.limits is None else axis.limits for axis in reduced]
    arguments = ReduceArguments(
        source=source,
        result=result,
        kept=np.array([(a.turns, a.step, a.side - a.step, *a[1:3]) for a in kept], np.int64),
        reduced=np.array([axis[:2] for axis in reduced], np.int64),
        limits=np.array(limits, np.int32),
        spans=np.array(np.column_stack([spans.start, spans.counts]) if spans else [], np.int64),
        span_step=spans.step if spans else 1,
        divisors=np.array(spans.divisor if spans else [divisor], np.float32),
        lane_stride=walk.lane_stride,
        outputs=outputs,
        chunk_outputs=chunk_outputs,
    )
    is_one_register = kept[-1].step <= _SIDE_BY_SIDE  # a wider run is several totals already
    wants_several = is_one_register and longest and longest[-1] >= _WORTH_SEVERAL_TOTALS
    kernel = Reduce(
        kind=kind,
        lanes=walk.lanes,
        kept=len(kept),
        spanned_by=walk.spanned_by,
        is_masked=tuple(axis.limits is not None for axis in reduced),
        is_long=tuple(kind == "sum" and count > LONGEST_PLAIN_SUM for count in longest),
        totals=_SIDE_BY_SIDE if wants_several else 1,
        folds=walk.folds,
        scatters=walk.lane_stride > 0,
    )
    return Step(kernel, arguments, chunks)
