"""The generators that take one element at a time: arithmetic, and the change of layout."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Vectors
from cocolab.kernels.kernel import (
    LINE_FLOATS,
    Floats,
    Int64s,
    Kernel,
    Place,
    Step,
    ceil_div,
    share_out,
)
from cocolab.kernels.layout import Stored

IN_ORDER = (0, 1, 2, 3)
_RUN_VECTORS = 256
_PACE_LINES, _FLOATS_AHEAD = 256, 6000
_SHORT_LINE = 8  # floats; a copy runs along the longest axis instead

Lines = tuple[Place, np.ndarray, np.ndarray]  # where each line starts, and each element in one


class MapArguments(NamedTuple):
    source: Place
    other: Place
    result: Place
    clamp: Floats
    affine: Floats  # a scale and a shift for each run
    vectors: int
    run_vectors: int
    runs: int
    chunk_runs: int


@dataclass(frozen=True)
class Map(Kernel):
    """`clamp(source * scale + shift + other)`, or a part of that, where all have one layout."""

    Arguments = MapArguments

    lanes: int
    scales: bool
    adds: bool

    def emit(self, b: Builder, args: Any) -> None:
        first, lanes = b.chunk * args.chunk_runs, self.lanes
        low, high = b.splat(args.clamp[0], lanes), b.splat(args.clamp[1], lanes)
        with b.range(first, (first + args.chunk_runs).at_most(args.runs)) as run:
            affine = [b.splat(args.affine[2 * run + n], lanes) for n in range(2 * self.scales)]
            start = run * args.run_vectors
            with b.range(start, (start + args.run_vectors).at_most(args.vectors)) as vector:
                at = vector * lanes
                value = b.load(args.source + at, lanes)
                if self.scales:
                    value = b.multiply_add(value, *affine)
                if self.adds:
                    value = b.add(value, b.load(args.other + at, lanes))
                b.store(args.result + at, b.clamp(value, low, high))


def map_step(
    sources: list[Stored],
    result: Stored,
    clamp: tuple[float, float],
    affine: np.ndarray | None,
    lanes: int,
    threads: int,
) -> Step:
    """The sum of one or two sources. `affine` has a row of scale and shift for each channel."""
    layout, run_vectors = result.layout, _RUN_VECTORS
    if affine is not None:  # then a run is a channel, which must be whole vectors
        lanes = math.gcd(lanes, layout.channel_stride)
        run_vectors = layout.channel_stride // lanes
    vectors = ceil_div(result.buffer.floats, lanes)  # the arena rounds every buffer up
    runs = ceil_div(vectors, run_vectors)
    chunks, chunk_runs = share_out(runs, 3 * run_vectors, threads)
    arguments = MapArguments(
        source=sources[0].place(),
        other=sources[-1].place(),
        result=result.place(),
        clamp=np.array(clamp, np.float32),
        affine=np.tile([] if affine is None else affine, (layout.slices, 1)).astype(np.float32),
        vectors=vectors,
        run_vectors=run_vectors,
        runs=runs,
        chunk_runs=chunk_runs,
    )
    return Step(Map(lanes, affine is not None, len(sources) == 2), arguments, chunks)


def copy_channels_steps(
    source: Stored, channels: range, result: Stored, first: int, lanes: int, threads: int
) -> list[Step]:
    """Copies some channels to those from `first` on, between layouts with the same tiles."""
    stride = source.layout.channel_stride
    lanes = math.gcd(lanes, stride)
    chunks, chunk_runs = share_out(len(channels), 3 * stride // lanes, threads)
    steps = []
    for number in range(source.layout.slices):
        start = source.place(number, channels.start * stride)
        arguments = MapArguments(
            source=start,
            other=start,
            result=result.place(number, first * stride),
            clamp=np.array([-np.inf, np.inf], np.float32),
            affine=np.zeros(0, np.float32),
            vectors=len(channels) * stride // lanes,
            run_vectors=stride // lanes,
            runs=len(channels),
            chunk_runs=chunk_runs,
        )
        steps.append(Step(Map(lanes, scales=False, adds=False), arguments, chunks))
    return steps


class ConvertArguments(NamedTuple):
    source: Place
    source_lines: Int64s  # where each line starts; see `Layout.offsets`
    source_pace: int  # floats for each `_PACE_LINES` lines
    result: Place
    result_lines: Int64s
    result_pace: int
    offsets: Int64s  # of each element in a line of the source, and in one of the result
    lines_ahead: int
    cols: int
    lines: int
    chunk_lines: int


@dataclass(frozen=True)
class Convert(Kernel):
    """Copies from any layout to any other."""

    Arguments = ConvertArguments

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_lines
        with b.range(first, (first + args.chunk_lines).at_most(args.lines)) as line:
            source = args.source + args.source_lines[line]
            result = args.result + args.result_lines[line]
            # Neither tensor is walked in order, but both at about an even pace.
            for tensor, pace in ((args.source, args.source_pace), (args.result, args.result_pace)):
                ahead = tensor + (line + args.lines_ahead) * pace // _PACE_LINES
                with b.range(0, args.cols // LINE_FLOATS + 1) as n:
                    b.prefetch(ahead + n * LINE_FLOATS, 1, write=tensor is args.result)

            def copy(col: Int, _: Vectors) -> Vectors:
                result[args.offsets[2 * col + 1]] = source[args.offsets[2 * col]]
                return []

            b.unrolled(4, 0, args.cols, [], copy)


def convert_step(
    source: Stored, result: Stored, threads: int, order: tuple[int, ...] = IN_ORDER
) -> Step:
    """Axis n of the result is axis `order[n]` of the source, so a transpose costs nothing more."""
    reads = [source.layout.axis_offsets()[axis] for axis in order]
    writes, shape = result.layout.axis_offsets(), result.layout.shape
    along = 3 if shape[3] >= _SHORT_LINE else max((3, 2, 1), key=shape.__getitem__)
    source_cols, result_cols = reads.pop(along), writes.pop(along)
    source_lines, result_lines = (np.ravel(sum(np.ix_(*axes))) for axes in (reads, writes))
    # Lines that share cache lines go together, while those are in the cache. Those of the result
    # matter most, unless the source is read across its grain.
    across = order[along] != 3 and source.layout.grid.lanes == 1
    ranking = np.argsort(source_lines if across else result_lines)
    reading = source.place(), source_lines[ranking], source_cols
    return lines_step(reading, (result.place(), result_lines[ranking], result_cols), threads)


def lines_step(reads: Lines, writes: Lines, threads: int) -> Step:
    """Copy element by element."""
    (source, source_lines, source_cols), (result, result_lines, result_cols) = reads, writes
    lines, cols = len(source_lines), len(source_cols)
    chunks, chunk_lines = share_out(lines, 3 * cols, threads)
    arguments = ConvertArguments(
        source=source,
        source_lines=source_lines,
        source_pace=source.buffer.floats * _PACE_LINES // lines,
        result=result,
        result_lines=result_lines,
        result_pace=result.buffer.floats * _PACE_LINES // lines,
        offsets=np.column_stack([source_cols, result_cols]),
        lines_ahead=ceil_div(_FLOATS_AHEAD, cols),
        cols=cols,
        lines=lines,
        chunk_lines=chunk_lines,
    )
    return Step(Convert(), arguments, chunks)
