"""One kernel for what works on a picture's planes within tiles: resizes, pads and new tiles.

Each works on the rows and on the columns apart. A line of the result's tile is a sum of a few
*terms*: a line of the source's tile, moved over by some lanes, with a mask and a weight for each
lane. Where the result's tile is a whole multiple of the source's, all lanes want the same one or
two terms. Elsewhere each row or column of lanes may want its own, which is slower but no different.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer, Vector
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Layout, Stored


class Taps(NamedTuple):
    """Along one axis, output i is the sum over t of `weights[i, t]` times pixel `pixels[i, t]`."""

    pixels: np.ndarray
    weights: np.ndarray

    @classmethod
    def unchanged(cls, size: int) -> "Taps":
        return cls(np.arange(size)[:, None], np.ones((size, 1), np.float32))

    @property
    def blends(self) -> bool:
        return bool(((self.weights != 0).sum(axis=1) > 1).any())


class Terms(NamedTuple):
    offsets: np.ndarray  # by line of the result's tile, and term
    masks: np.ndarray  # these two, by lane as well
    weights: np.ndarray


class ResampleArguments(NamedTuple):
    source: Place
    source_stride: int
    source_cols: int
    row_offsets: Int64s
    row_masks: Int32s
    row_weights: Floats
    col_offsets: Int64s
    col_masks: Int32s
    col_weights: Floats
    result: Place
    result_stride: int
    rows: int
    cols: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class Resample(Kernel):
    """Makes a row from the source's rows, in scratch memory, and then its cells from that row's."""

    Arguments = ResampleArguments

    row_terms: int
    col_terms: int
    blends: bool  # if not, a lane has at most one term, and keeps its bits

    def emit(self, b: Builder, args: Any) -> None:
        first, line = b.chunk * args.chunk_planes, b.scratch + b.lanes
        rows = partial(_read_terms, b, args.row_offsets, args.row_masks, args.row_weights)
        cols = partial(_read_terms, b, args.col_offsets, args.col_masks, args.col_weights)
        with (
            b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane,
            b.range(0, args.rows) as row,
        ):
            source = args.source + plane * args.source_stride
            result = args.result + (plane * args.result_stride + row * args.cols * b.lanes)
            terms = rows(row, self.row_terms)
            with b.range(0, args.source_cols) as col:
                cell = source + col * b.lanes
                b.prefetch(cell + terms[0][0] + args.source_stride, 1)
                value = self._sum(b, cell, terms)
                b.store(line + col * b.lanes, value)
            with b.range(0, args.cols) as col:
                b.prefetch(result + args.result_stride + col * b.lanes, 1, write=True)
                b.store(result + col * b.lanes, self._sum(b, line, cols(col, self.col_terms)))

    def _sum(self, b: Builder, source: Pointer, terms: list[tuple[Int, Vector, Vector]]) -> Vector:
        total = b.splat(0.0)
        for offset, mask, weight in terms:
            value = b.load(source + offset)
            if self.blends:  # a weight of zero would not silence the NaN beyond the picture
                total = b.multiply_add(b.keep(value, mask), weight, total)
            else:
                total = b.keep(value, mask, total)
        return total


def _read_terms(
    b: Builder, offsets: Pointer, masks: Pointer, weights: Pointer, line: Int, count: int
) -> list[tuple[Int, Vector, Vector]]:
    numbers = [line * count + term for term in range(count)]
    return [
        (offsets[n], b.load(masks + n * b.lanes), b.load(weights + n * b.lanes)) for n in numbers
    ]


def resample_step(down: Taps, across: Taps, source: Stored, result: Stored, threads: int) -> Step:
    """The two layouts have one grid, and any tiles."""
    reads, writes = source.layout, result.layout
    assert reads.grid == writes.grid
    rows = _terms(down, 0, reads, writes)
    cols = _terms(across, 1, reads, writes)
    blends = down.blends or across.blends
    kernel = Resample(rows.offsets.shape[1], cols.offsets.shape[1], blends)
    planes, line = writes.slices * writes.shape[1], reads.tile[1]
    work = 2 * writes.tile[0] * (line * kernel.row_terms + cols.offsets.size)
    chunks, chunk_planes = share_out(planes, work, threads)
    arguments = ResampleArguments(
        source.place(),
        reads.channel_stride,
        reads.tile[1],
        *rows,
        *cols,
        result.place(),
        writes.channel_stride,
        *writes.tile,
        planes,
        chunk_planes,
    )
    # A load that moves lanes over reaches up to a vector beyond the line, to either side.
    return Step(kernel, arguments, chunks, (line + 2) * reads.grid.lanes)


def retile_step(source: Stored, result: Stored, threads: int) -> Step:
    """Copies a picture into other tiles of the same grid."""
    down, across = map(Taps.unchanged, source.layout.shape[2:])
    return resample_step(down, across, source, result, threads)


def _terms(taps: Taps, axis: int, reads: Layout, writes: Layout) -> Terms:
    grid = reads.grid
    line_stride, lane_stride = ((reads.row_stride, grid.cols), (grid.lanes, 1))[axis]
    outputs, tap = np.nonzero(taps.weights)
    tile, line = np.divmod(outputs, writes.tile[axis])
    source_tile, source_line = np.divmod(taps.pixels[outputs, tap], reads.tile[axis])
    offset = source_line * line_stride + (source_tile - tile) * lane_stride
    # The taps of one line that have the same offset are one term.
    distinct, which = np.unique(np.stack([line, offset], axis=1), axis=0, return_inverse=True)
    term = which.ravel() - np.searchsorted(distinct[:, 0], line)
    offsets = np.zeros((writes.tile[axis], term.max(initial=0) + 1), np.int64)
    by_tile = np.zeros((*offsets.shape, grid[1 + axis]), np.float32)
    offsets[line, term], by_tile[line, term, tile] = offset, taps.weights[outputs, tap]
    weights = by_tile[..., np.arange(grid.lanes) // lane_stride % grid[1 + axis]]
    return Terms(offsets, -(weights != 0).astype(np.int32), weights)
