"""The patch: the input under one register tile, copied to where the sums can read it fastest.

All filters read the same patch, so the copy is cheap beside them. It makes the reads contiguous,
supplies the padding, and leaves the inner loops the same for every size of picture.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cocolab.graph.windows import Window
from cocolab.kernels.builder import Builder, Int, Pointer, Vector


@dataclass(frozen=True)
class PatchAxis:
    """The rows, or the columns, of a patch."""

    window: Window
    outputs: int

    @property
    def overlaps(self) -> bool:
        """Whether copying the whole span takes less room than a line for each output and tap."""
        return self.window.span(self.outputs) <= self.outputs * self.window.taps

    def position(self, output: Any, tap: Any) -> Any:
        """The line of the patch that this output reads for this tap."""
        if self.overlaps:
            return output * self.window.stride + tap * self.window.dilation
        return output + tap * self.outputs

    @cached_property
    def sources(self) -> list[int]:
        """For each line of the patch, the input's line, counted from the first output's window."""
        window = self.window
        if self.overlaps:
            return list(range(window.span(self.outputs)))
        taps, outputs = range(window.taps), range(self.outputs)
        return [
            output * window.stride + tap * window.dilation for tap in taps for output in outputs
        ]


@dataclass(frozen=True)
class Patch:
    down: PatchAxis
    across: PatchAxis

    @classmethod
    def under(cls, windows: tuple[Window, Window], rows: int, cols: int) -> "Patch":
        down, across = (window.unpadded for window in windows)
        return cls(PatchAxis(down, rows), PatchAxis(across, cols))

    @property
    def width(self) -> int:
        return len(self.across.sources)

    @property
    def cells(self) -> int:
        """Vectors for each channel."""
        return len(self.down.sources) * self.width

    def cell(self, row: int, col: int, tap: Any) -> Any:
        """The vector that the output at (row, col) reads for a tap, or for an array of taps."""
        tap_row, tap_col = divmod(tap, self.across.window.taps)
        return self.down.position(row, tap_row) * self.width + self.across.position(col, tap_col)

    def emit_copy(
        self,
        b: Builder,
        args: Any,
        source: Pointer,
        channels: Int,
        top: Int,
        left: Int,
        padding: Vector | None = None,
    ) -> None:
        """Fill the scratch memory with the patch of the tile whose first output is (top, left)."""
        rows = self.each_row(b, args, top, left, padding)
        with rows as (row, read), b.range(0, channels) as channel:
            packed = b.scratch + (channel * self.cells + row * self.width) * b.lanes
            for col, cell in enumerate(read(source + channel * args.source_stride)):
                b.store(packed + col * b.lanes, cell)

    @contextmanager
    def each_row(
        self, b: Builder, args: Any, top: Int, left: Int, padding: Vector | None = None
    ) -> Iterator[tuple[Int, Callable[[Pointer], Iterator[Vector]]]]:
        """A loop that gives the row, and a function that reads its cells from a channel's plane."""
        lanes = b.lanes
        columns = [left * self.across.window.stride + col for col in self.across.sources]
        offsets = [args.col_offsets[column] for column in columns]
        with b.range(0, len(self.down.sources)) as row:
            line = top * self.down.window.stride + args.patch_rows[row]
            row_mask = b.load(args.row_masks + line * lanes)
            masks = [b.both(row_mask, b.load(args.col_masks + col * lanes)) for col in columns]
            row_offset = args.row_offsets[line]

            def read(plane: Pointer) -> Iterator[Vector]:
                first = b.disguise(plane + row_offset)
                for offset, mask in zip(offsets, masks, strict=True):
                    yield b.keep(b.load(first + offset), mask, padding)

            yield row, read

    def emit_prefetch(self, b: Builder, args: Any, plane: Pointer, top: Int, left: Int) -> None:
        """Ask for the columns of one channel that the next tile to the right will add."""
        window = self.across.window
        fresh = self.across.outputs * window.stride
        middle = left * window.stride + window.reach // 2
        first = plane + (args.col_offsets[middle] + (fresh + window.reach // 2) * b.lanes)
        for row in self.down.sources:
            b.prefetch(
                first + args.row_offsets[top * self.down.window.stride + row], fresh * b.lanes
            )
