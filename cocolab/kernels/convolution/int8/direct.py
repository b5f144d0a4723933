"""The convolution in int8. Its input and its result are still float32.

The patch is rounded as it is copied, the sums are int32, and the epilogue scales them. An entry is
one dot product for each filter and output, and the methods differ in what fills a lane's slots:

    "dense"     neighbouring channels
    "channels"  the same, but entries whose weights are all zero are left out
    "squares"   a square of 2x2 taps (1x2 with two slots), a few of which cover a pattern
    "gather"    any columns that a block of filters keeps, joined in the innermost loop

For "gather" a cell holds one code, and zeros in its other slots, so that an OR joins cells. The
first part of the channels has its codes in the first slot, and so on. Where an entry needs a code
in another slot, it loads the cell from a byte or two to one side.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_
from typing import Any

from cocolab.kernels.builder import I8, Builder, Int, Pointer, Vectors
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.dot_product import Dot, Quantiser, load_integers, splat_integer
from cocolab.kernels.vectors import Lanes


def squares_of(width: int) -> list[list[int]]:
    """The taps in the slots of each square that lies within a 3x3 kernel."""
    rows = width // 2
    slots = [3 * row + col for row, col in product(range(rows), range(2))]
    return [
        [3 * top + left + tap for tap in slots] for top, left in product(range(4 - rows), range(2))
    ]


@dataclass(frozen=True, kw_only=True)
class IntegerConvolution(Convolution):
    dot: Dot
    method: str
    has_gains: bool = False  # so each channel is rounded with a scale of its own

    @property
    def cells_joined(self) -> int:
        """For each input of an entry."""
        return self.dot.width if self.method == "gather" else 1

    @property
    def channels_in_a_cell(self) -> int:
        return self.dot.width if self.method in ("dense", "channels") else 1

    @property
    def margin(self) -> int:
        """Vectors of zeros at each end of the patch, for the loads that are to one side."""
        return int(self.method == "gather")

    def patch_vectors(self, channels: Any) -> Any:
        planes = (channels + (self.channels_in_a_cell - 1)) // self.channels_in_a_cell
        return planes * self.patch.cells + 2 * self.margin

    def _copy(
        self, b: Builder, args: Any, source: Pointer, first: Int, channels: Int, top: Int, left: Int
    ) -> None:
        zero_point, shared = (Lanes(b, b.splat(args.levels[n])) for n in range(2))
        quantise, reciprocals = Quantiser(zero_point, self.dot), args.levels + (first + 1)
        with self.patch.each_row(b, args, top, left) as (row, read):

            def codes_of(channel: Int) -> list[Lanes]:
                factor = Lanes(b, b.splat(reciprocals[channel])) if self.has_gains else shared
                cells = read(source + channel * args.source_stride)
                return [quantise(factor * Lanes(b, cell)) for cell in cells]

            def store(plane: Int, cells: list[Lanes]) -> None:
                start = plane * self.patch.cells + row * self.patch.width + self.margin
                for col, cell in enumerate(cells):
                    b.store(b.scratch + (start + col) * b.lanes, cell.value)

            fill = self._fill_one_slot if self.method == "gather" else self._fill_with_channels
            fill(b, channels, codes_of, store)
        if self.method == "squares":
            self._join_squares(b, channels)
        if self.margin:
            for vector in (0, self.patch_vectors(channels) - 1):
                b.store(b.scratch + vector * b.lanes, b.splat(0.0))

    def _fill_with_channels(
        self, b: Builder, channels: Int, codes_of: Callable[..., Any], store: Callable[..., None]
    ) -> None:
        """Spare slots repeat the last channel. Their weights are zero."""
        slots = self.channels_in_a_cell
        with b.range(0, (channels + (slots - 1)) // slots) as plane:
            rows = [codes_of((plane * slots + n).at_most(channels - 1)) for n in range(slots)]
            store(plane, [self._in_slots(codes) for codes in zip(*rows, strict=True)])

    def _fill_one_slot(
        self, b: Builder, channels: Int, codes_of: Callable[..., Any], store: Callable[..., None]
    ) -> None:
        part = (channels + (self.dot.width - 1)) // self.dot.width
        with b.range(0, self.dot.width) as slot:
            shift = splat_integer(b, (slot * self.dot.slot_bits).value)
            with b.range(slot * part, (slot * part + part).at_most(channels)) as channel:
                store(channel, [code << shift for code in codes_of(channel)])

    def _join_squares(self, b: Builder, channels: Int) -> None:
        """In place: a cell takes in only later ones, which still hold single codes."""
        squares = squares_of(self.dot.width)
        steps = [self.patch.cell(0, 0, tap) for tap in squares[0]]
        corners = {self.patch.cell(*output, taps[0]) for output in self.outputs for taps in squares}
        with b.range(0, channels) as channel:
            plane = b.scratch + channel * (self.patch.cells * b.lanes)
            for corner in sorted(corners):
                codes = [load_integers(b, plane + (corner + step) * b.lanes) for step in steps]
                b.store(plane + corner * b.lanes, self._in_slots(codes).value)

    def _in_slots(self, codes: Any) -> Lanes:
        return reduce(or_, (code << n * self.dot.slot_bits for n, code in enumerate(codes)))

    def _start(self, b: Builder, args: Any, block: Int, group: Int, saved: Pointer) -> Vectors:
        """The first block starts with what takes the zero point back out of the sums."""

        def afresh() -> Vectors:
            starts = args.starts + args.first_filters[group]
            firsts = [splat_integer(b, starts[f].value).value for f in range(self.filters)]
            return [first for first in firsts for _ in self.outputs]

        def resumed() -> Vectors:
            return [load_integers(b, saved + n * b.lanes).value for n in range(self.sums)]

        return b.switch(block > 0, [afresh, resumed])

    def _accumulate(
        self, b: Builder, args: Any, inputs: Pointer, run: Int, sums: Vectors
    ) -> Vectors:
        first, joined = args.bounds[run], self.cells_joined
        cells = args.cells + first * -1 if self.dense else args.cells
        patch = Pointer(b.code, inputs.address, I8)
        vector_bytes = 4 * b.lanes

        def add_entry(entry: Int, sums: Vectors) -> Vectors:
            unit = 1 if self.method == "gather" else vector_bytes
            columns = [patch + cells[entry * joined + n] * unit for n in range(joined)]
            weights, sums = args.weights + entry * self.filters, list(sums)
            loaded: dict[int, Lanes] = {}
            factors: dict[int, Lanes] = {}
            for cell, f, n in self._multiply_adds((0,), 0):
                if f not in factors:
                    factors[f] = Lanes(b, b.splat(weights[f])).bits()
                if cell not in loaded:
                    parts = (load_integers(b, column + cell * vector_bytes) for column in columns)
                    loaded[cell] = reduce(or_, parts)
                sums[n] = self.dot.add(b, sums[n], loaded[cell].value, factors[f].value)
            return sums

        return b.unrolled(self.unroll, first, args.bounds[run + 1], sums, add_entry)

    def _finish(
        self, b: Builder, args: Any, group: Int, top: Int, left: Int, sums: Vectors
    ) -> Vectors:
        first, values = args.first_filters[group], []
        for f in range(self.filters):
            scale, bias = (b.splat(table[first + f]) for table in (args.scales, args.bias))
            for total in sums[f * len(self.outputs) :][: len(self.outputs)]:
                values.append(b.multiply_add(Lanes(b, total).to_float().value, scale, bias))
        return super()._finish(b, args, group, top, left, values)
