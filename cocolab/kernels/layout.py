"""How activations lie in memory.

A picture is cut into a grid of tiles, one for each vector lane, and stored as
`[channel][row in the tile][column in the tile][lane]`. Moving by one pixel is then moving by one
whole vector, so every tap of a window is a load at a constant offset, and neighbouring outputs
can share their loads. A grid of one tile is torch's ordinary NCHW.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cocolab.graph.node import Shape
from cocolab.graph.windows import Pair, Window
from cocolab.kernels.codes import Coding
from cocolab.kernels.kernel import LINE_FLOATS, Buffer, Place, ceil_div


class Grid(NamedTuple):
    """Lanes spent on samples of the batch, on rows of tiles, and on columns of tiles."""

    samples: int = 1
    rows: int = 1
    cols: int = 1

    @property
    def lanes(self) -> int:
        return self.samples * self.rows * self.cols


@dataclass(frozen=True)
class Layout:
    """Tiles may overhang the picture. What lies there is arbitrary, and readers mask it."""

    shape: Shape  # samples, channels, height, width
    grid: Grid
    tile: Pair

    @classmethod
    def plain(cls, shape: Shape) -> "Layout":
        if len(shape) != 4:
            samples, channels = (*shape, 1, 1)[:2]
            shape = (samples, channels, 1, math.prod(shape[2:]))
        return cls(shape, Grid(), (shape[2], shape[3]))

    @property
    def row_stride(self) -> int:
        return self.tile[1] * self.grid.lanes

    @property
    def channel_stride(self) -> int:
        floats = self.tile[0] * self.row_stride
        if self.grid.lanes == 1:
            return floats
        # An odd number of lines spreads the channels over all of the cache's sets.
        return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS

    @property
    def slices(self) -> int:
        """A slice is the samples that share their vectors."""
        return self.shape[0] // self.grid.samples

    @property
    def slice_stride(self) -> int:
        return self.shape[1] * self.channel_stride

    @property
    def flattened(self) -> "Layout":
        """The same memory, as if each tile were one row, and none overhung the picture."""
        cells = self.tile[0] * self.tile[1]
        return Layout(
            (*self.shape[:2], self.grid.rows, cells * self.grid.cols), self.grid, (1, cells)
        )

    def with_channels(self, channels: int) -> "Layout":
        return Layout((self.shape[0], channels, *self.shape[2:]), self.grid, self.tile)

    def offsets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By plane (sample and channel), row and column. A pixel lies at the sum of its three."""
        samples, channels, height, width = map(np.arange, self.shape)
        whole, lane = np.divmod(samples, self.grid.samples)
        sample = whole * self.slice_stride + lane * self.grid.rows * self.grid.cols
        tile_row, row = np.divmod(height, self.tile[0])
        tile_col, col = np.divmod(width, self.tile[1])
        return (
            np.add.outer(sample, channels * self.channel_stride).ravel(),
            row * self.row_stride + tile_row * self.grid.cols,
            col * self.grid.lanes + tile_col,
        )

    def axis_offsets(self) -> list[np.ndarray]:
        """As `offsets`, but with samples and channels apart."""
        planes, rows, cols = self.offsets()
        return [planes[:: self.shape[1]], planes[: self.shape[1]], rows, cols]

    def filled_with(self, values: np.ndarray) -> np.ndarray:
        """Memory in this layout, holding values that broadcast to its shape."""
        memory = np.zeros(self.slices * self.slice_stride, np.float32)
        memory[sum(np.ix_(*self.axis_offsets()))] = values
        return memory

    def lines(self, axis: int, window: Window, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """Where to find each row (axis 0) or column under `outputs` windows, and its lanes' mask.

        A line beyond the tile's edge belongs to a neighbouring lane. Loading a few floats to one
        side of its vector moves every lane over at once, so no halo is ever stored. The mask is 0
        for the lanes that then fall outside the picture, and -1 for the rest.
        """
        line_stride, lane_stride = ((self.row_stride, self.grid.cols), (self.grid.lanes, 1))[axis]
        position = np.arange(window.span(outputs)) - window.before
        tile_of_lane = np.arange(self.grid.lanes) // lane_stride % self.grid[1 + axis]
        pixel = np.add.outer(position, tile_of_lane * self.tile[axis])
        inside = (pixel >= 0) & (pixel < self.shape[2 + axis])
        tiles_over, line = np.divmod(position, self.tile[axis])
        offset = line * line_stride + tiles_over * lane_stride
        return offset * inside.any(axis=1), -inside.astype(np.int32)


@dataclass(frozen=True)
class Stored:
    """An activation in the arena. If it is held as codes, its layout's channels are planes."""

    buffer: Buffer
    layout: Layout
    coding: Coding | None = None

    @classmethod
    def new(cls, layout: Layout, coding: Coding | None = None) -> "Stored":
        layout = layout.with_channels(coding.planes) if coding else layout
        return cls(Buffer(layout.slices * layout.slice_stride), layout, coding)

    def place(self, slice_number: int = 0, further: int = 0) -> Place:
        return Place(self.buffer, slice_number * self.layout.slice_stride + further)


def layouts_for_window(
    current: Layout,
    result: Shape,
    axes: tuple[Window, Window],
    lanes: int,
    preferred: Grid | None = None,
    square: int = 1,
) -> tuple[Layout, Layout]:
    """Layouts for the input and the result of a convolution or a pool.

    Each lane computes its own tile, so the two share a grid, and an input tile is the stride
    times a result tile. The input stays as it is unless another layout wastes clearly fewer lanes.
    A `preferred` grid is worth a conversion, but is given up where the picture is too small for it.
    The result's tiles start at multiples of `square`.
    """

    def fit(grid: Grid, tile: Pair) -> tuple[Layout, Layout]:
        reads, writes = [], []
        for window, count, side, given, made in zip(
            axes, grid[1:], tile, current.shape[2:], result[2:], strict=True
        ):
            written = max(ceil_div(made, count), ceil_div(side, window.stride) * (count > 1))
            written += -written % square * (count > 1)
            reads.append(written * window.stride if count > 1 else given)
            writes.append(written)
        return (
            Layout(current.shape, grid, (reads[0], reads[1])),
            Layout(result, grid, (writes[0], writes[1])),
        )

    def cost(pair: tuple[Layout, Layout]) -> tuple[float, int]:
        source, made = pair
        conversion = 1.0 if source == current else 1.1 if source.grid == current.grid else 1.15
        favour = 0.8 if made.grid == preferred else 1.0
        vectors = made.slices * math.prod(made.tile)
        return favour * conversion * vectors, made.slices * sum(made.tile)

    height, width = current.shape[2:]
    choices = [
        fit(grid, (ceil_div(height, grid.rows), ceil_div(width, grid.cols)))
        for grid in grids_of(lanes, result[0])
    ]
    if current.grid.lanes == lanes:
        choices.append(fit(current.grid, current.tile))
    return min(choices, key=cost)


def grids_of(lanes: int, batch: int) -> list[Grid]:
    if batch == lanes:
        return [Grid(samples=lanes)]
    return [Grid(1, lanes >> power, 1 << power) for power in range(lanes.bit_length())]
