"""The generators of pools."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import F32, Builder, Int, Vector, Vectors
from cocolab.kernels.codes import largest_bytes, unsigned
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Stored
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vectors import Lanes


class MaxPoolArguments(NamedTuple):
    source: Place
    source_stride: int
    row_offsets: Int64s  # see `Layout.lines`
    row_masks: Int32s
    col_offsets: Int64s
    col_masks: Int32s
    result: Place
    result_stride: int
    rows: int
    cols: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class MaxPool(Kernel):
    """Each lane pools its own tile. Padding counts as minus infinity, or as the lowest code."""

    Arguments = MaxPoolArguments

    down: Window
    across: Window
    dot: Dot | None = None  # if it pools codes

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_planes

        def lines(window: Window, output: Int, offsets: Any, masks: Any) -> list[tuple[Int, Any]]:
            taps = [output * window.stride + tap * window.dilation for tap in range(window.taps)]
            return [(offsets[line], b.load(masks + line * b.lanes)) for line in taps]

        with (
            b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane,
            b.range(0, args.rows) as row,
        ):
            source = args.source + plane * args.source_stride
            result = args.result + (plane * args.result_stride + row * args.cols * b.lanes)
            rows = lines(self.down, row, args.row_offsets, args.row_masks)
            with b.range(0, args.cols) as col:
                cols = lines(self.across, col, args.col_offsets, args.col_masks)
                # The next plane's cells: the processor does not follow so many short rows.
                for (down, _), (across, _) in product(
                    rows[-self.down.stride :], cols[-self.across.stride :]
                ):
                    b.prefetch(source + args.source_stride + down + across, 1)
                cells = [
                    (b.load(source + down + across), b.both(row_mask, col_mask))
                    for down, row_mask in rows
                    for across, col_mask in cols
                ]
                b.store(result + col * b.lanes, self._largest(b, cells))

    def _largest(self, b: Builder, cells: list[tuple[Vector, Vector]]) -> Vector:
        """The largest of some vectors, each with its mask."""
        if self.dot is None:
            return b.largest([b.keep(*cell, b.splat(-math.inf)) for cell in cells])
        words = [unsigned(self.dot, Lanes(b, x).bits()) & Lanes(b, mask) for x, mask in cells]
        return unsigned(self.dot, reduce(largest_bytes, words)).value


def max_pool_step(
    windows: tuple[Window, Window], source: Stored, result: Stored, threads: int
) -> Step:
    rows, cols = result.layout.tile
    planes = result.layout.slices * result.layout.shape[1]
    work = 4 * rows * cols * windows[0].taps * windows[1].taps
    chunks, chunk_planes = share_out(planes, work, threads)
    arguments = MaxPoolArguments(
        source.place(),
        source.layout.channel_stride,
        *source.layout.lines(0, windows[0], rows),
        *source.layout.lines(1, windows[1], cols),
        result.place(),
        result.layout.channel_stride,
        rows,
        cols,
        planes,
        chunk_planes,
    )
    return Step(MaxPool(*windows, source.coding.dot if source.coding else None), arguments, chunks)


class Spans(NamedTuple):
    """Along one axis, output i sums `start[i]` up to `stop[i]`, and divides by `divisor[i]`."""

    start: np.ndarray
    stop: np.ndarray
    divisor: np.ndarray

    @classmethod
    def adaptive(cls, size: int, outputs: int) -> "Spans":
        edges = np.arange(outputs + 1) * size
        start, stop = edges[:-1] // outputs, -(-edges[1:] // outputs)
        return cls(start, stop, stop - start)

    @classmethod
    def sliding(cls, size: int, outputs: int, window: Window, *, count_padding: bool) -> "Spans":
        first = np.arange(outputs) * window.stride - window.before
        last = np.minimum(first + window.taps, size + window.after)
        start, stop = first.clip(0), last.clip(max=size)
        return cls(start, stop, last - first if count_padding else stop - start)


class AverageArguments(NamedTuple):
    source: Place
    source_planes: Int64s  # see `Layout.offsets`
    source_rows: Int64s
    source_cols: Int64s
    result: Place
    result_planes: Int64s
    result_rows: Int64s
    result_cols: Int64s
    row_spans: Int64s  # start and stop of each
    col_spans: Int64s
    counts: Floats
    rows: int
    cols: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class Average(Kernel):
    """Scalar code, because a span may cross lanes. It reads and writes any layout."""

    Arguments = AverageArguments

    is_long: bool = False  # see `summed`

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_planes
        with (
            b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane,
            b.range(0, args.rows) as row,
            b.range(0, args.cols) as col,
        ):
            source = args.source + args.source_planes[plane]
            left, right = args.col_spans[2 * col], args.col_spans[2 * col + 1]

            def add_row(y: Int, total: Vectors) -> Vectors:
                # A sum for each row loses less to rounding than one long sum.
                line = source + args.source_rows[y]

                def add_cell(x: Int, own: Vectors) -> Vectors:
                    return [b.add(own[0], line[args.source_cols[x]])]

                (own,) = summed(b, left, right, [F32(0)], add_cell, is_long=self.is_long)
                return [b.add(total[0], own)]

            top, bottom = args.row_spans[2 * row], args.row_spans[2 * row + 1]
            (total,) = summed(b, top, bottom, [F32(0)], add_row, is_long=self.is_long)
            at = args.result_planes[plane] + args.result_rows[row] + args.result_cols[col]
            args.result[at] = b.code.fdiv(total, args.counts[row * args.cols + col])


def average_step(down: Spans, across: Spans, source: Stored, result: Stored, threads: int) -> Step:
    counts = np.outer(down.divisor, across.divisor)
    planes = math.prod(result.layout.shape[:2])
    chunks, chunk_planes = share_out(planes, 3 * int(counts.sum()), threads)
    arguments = AverageArguments(
        source.place(),
        *source.layout.offsets(),
        result.place(),
        *result.layout.offsets(),
        np.stack([down.start, down.stop], axis=1),
        np.stack([across.start, across.stop], axis=1),
        counts.astype(np.float32),
        len(down.divisor),
        len(across.divisor),
        planes,
        chunk_planes,
    )
    longest = max(int((spans.stop - spans.start).max()) for spans in (down, across))
    return Step(Average(longest > LONGEST_PLAIN_SUM), arguments, chunks)
