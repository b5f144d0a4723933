"""The generator that turns rows of features into channels in tiles, and back.

It takes a square of as many pixels and channels as there are lanes, and turns it in registers.
The rows of a plain picture go into tiles, and come back, in the same way.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder
from cocolab.kernels.kernel import Int64s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.elementwise import IN_ORDER
from cocolab.kernels.vectors import transposed

TO_CHANNELS, TO_ROWS = (0, 3, 1, 2), (0, 2, 3, 1)


class TransposeArguments(NamedTuple):
    source: Place
    result: Place
    starts: Int64s  # of each vector of pixels, in its first channel
    rows: Int64s  # [vector, lane]: where that pixel's row of features starts
    channels: int
    stride: int
    vectors: int
    chunk_vectors: int


@dataclass(frozen=True)
class Transpose(Kernel):
    Arguments = TransposeArguments

    to_rows: bool

    def emit(self, b: Builder, args: Any) -> None:
        first, lanes = b.chunk * args.chunk_vectors, b.lanes
        tiles, plain = (args.source, args.result) if self.to_rows else (args.result, args.source)
        with b.range(first, (first + args.chunk_vectors).at_most(args.vectors)) as vector:
            rows = [plain + args.rows[vector * lanes + lane] for lane in range(lanes)]
            pixels = tiles + args.starts[vector]
            with b.range(0, (args.channels + (lanes - 1)) // lanes) as square:
                channel = (square * lanes).at_most(args.channels - lanes)
                across = [row + channel for row in rows]
                down = [pixels + (channel + n) * args.stride for n in range(lanes)]
                reads, writes = (down, across) if self.to_rows else (across, down)
                turned = transposed(b, [b.load(place) for place in reads])
                # A lane beyond the picture has lane 0's row, so lane 0 is stored last.
                for place, values in reversed(list(zip(writes, turned, strict=True))):
                    b.store(place, values)


def can_transpose(source: Layout, result: Layout, order: tuple[int, ...]) -> bool:
    """Whether this is a change between plain rows and tiles, in rows of at least a vector."""
    tiles, plain = (source, result) if _gives_rows(result, order) else (result, source)
    if not plain.grid.lanes == 1 < tiles.grid.lanes:
        return False
    if order == IN_ORDER:
        return tiles.grid.lanes <= tiles.tile[1] == tiles.shape[3] / tiles.grid.cols
    fits = tiles.grid.lanes <= tiles.shape[1] and tiles.grid.samples == 1
    return order in (TO_CHANNELS, TO_ROWS) and fits


def _gives_rows(result: Layout, order: tuple[int, ...]) -> bool:
    return result.grid.lanes == 1 if order == IN_ORDER else order == TO_ROWS


def transpose_step(source: Stored, result: Stored, threads: int, order: tuple[int, ...]) -> Step:
    to_rows = _gives_rows(result.layout, order)
    tiles = (source if to_rows else result).layout
    channels, stride, lanes = tiles.shape[1], tiles.channel_stride, tiles.grid.lanes
    samples, _, down, across = tiles.axis_offsets()
    if order == IN_ORDER:  # a row of a tile takes the place of a row of features
        channels, stride = tiles.tile[1], lanes
        samples, across = tiles.offsets()[0], across[::channels]
    whole, lane = np.divmod(np.ravel(sum(np.ix_(samples, down, across))), lanes)
    starts, vector = np.unique(whole, return_inverse=True)
    rows = np.full((len(starts), lanes), -1, np.int64)
    rows[vector, lane] = np.arange(len(lane)) * channels
    chunks, chunk_vectors = share_out(len(starts), 6 * channels, threads)
    arguments = TransposeArguments(
        source=source.place(),
        result=result.place(),
        starts=starts * lanes,
        rows=np.where(rows < 0, rows[:, :1], rows),
        channels=channels,
        stride=stride,
        vectors=len(starts),
        chunk_vectors=chunk_vectors,
    )
    return Step(Transpose(to_rows), arguments, chunks)
