"""The generator of pools with small windows, in tiles. `reduction.py` takes all others."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import Builder, Int, Vector
from cocolab.kernels.codes import largest_bytes, unsigned
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.vectors import Lanes


class TiledPoolArguments(NamedTuple):
    source: Place
    source_stride: int
    row_offsets: Int64s  # see `Layout.lines`
    row_masks: Int32s
    col_offsets: Int64s
    col_masks: Int32s
    divisors: Floats  # of an average: a vector for each row, and then for each column
    result: Place
    result_stride: int
    rows: int
    cols: int
    planes: int
    chunk_planes: int


@dataclass(frozen=True)
class TiledPool(Kernel):
    """Each lane pools its own tile. Padding is zero in a sum, and else the lowest there is."""

    Arguments = TiledPoolArguments

    down: Window
    across: Window
    averages: bool = False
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
                if self.averages:
                    down, across = (
                        b.load(args.divisors + n * b.lanes) for n in (row, args.rows + col)
                    )
                    total = reduce(b.add, (b.keep(*cell) for cell in cells))
                    b.store(result + col * b.lanes, b.code.fdiv(total, b.code.fmul(down, across)))
                else:
                    b.store(result + col * b.lanes, self._largest(b, cells))

    def _largest(self, b: Builder, cells: list[tuple[Vector, Vector]]) -> Vector:
        """The largest of some vectors, each with its mask."""
        if self.dot is None:
            return b.largest([b.keep(*cell, b.splat(-math.inf)) for cell in cells])
        words = [unsigned(self.dot, Lanes(b, x).bits()) & Lanes(b, mask) for x, mask in cells]
        return unsigned(self.dot, reduce(largest_bytes, words)).value


def tiled_pool_step(
    windows: tuple[Window, Window],
    divisors: list[np.ndarray] | None,
    source: Stored,
    result: Stored,
    threads: int,
) -> Step:
    """An average has `divisors`, for its rows and for its columns. A max pool has none."""
    rows, cols = result.layout.tile
    planes = result.layout.slices * result.layout.shape[1]
    work = 4 * rows * cols * windows[0].taps * windows[1].taps
    chunks, chunk_planes = share_out(planes, work, threads)
    arguments = TiledPoolArguments(
        source.place(),
        source.layout.channel_stride,
        *source.layout.lines(0, windows[0], rows),
        *source.layout.lines(1, windows[1], cols),
        _by_lane(result.layout, divisors or []),
        result.place(),
        result.layout.channel_stride,
        rows,
        cols,
        planes,
        chunk_planes,
    )
    dot = source.coding.dot if source.coding else None
    return Step(TiledPool(*windows, bool(divisors), dot), arguments, chunks)


def _by_lane(layout: Layout, numbers: list[np.ndarray]) -> np.ndarray:
    """Numbers for a picture's rows and columns, as a vector for each row and column of a tile."""
    _, *tiles = np.unravel_index(np.arange(layout.grid.lanes), layout.grid)
    vectors = [
        own.take(np.add.outer(np.arange(side), tile * side), mode="clip")
        for own, tile, side in zip(numbers, tiles, layout.tile, strict=False)
    ]
    return np.concatenate(vectors or [np.zeros(0)]).astype(np.float32)
