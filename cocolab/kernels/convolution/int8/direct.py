"""The convolution in int8. Its input and its result are still float32.

The patch is rounded as it is copied, the sums are int32, and the epilogue scales them. An entry is
one dot product for each filter and output. Here a lane's slots hold neighbouring channels, and a
method that fills them in another way has a subclass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from cocolab.kernels.builder import I8, Builder, Int, Pointer, Vectors
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.dot_product import Dot, Quantiser, load_integers, splat_integer
from cocolab.kernels.vectors import Lanes


@dataclass(frozen=True, kw_only=True)
class IntegerConvolution(Convolution):
    dot: Dot
    has_gains: bool = False  # so each channel is rounded with a scale of its own

    @property
    def cells_joined(self) -> int:
        """How many cells make each input of an entry."""
        return 1

    @property
    def channels_in_a_cell(self) -> int:
        return self.dot.width

    @property
    def margin(self) -> int:
        """Vectors of zeros at each end of the patch, for the loads that are to one side."""
        return 0

    def cell_unit(self, lanes: int) -> int:
        """The bytes that an entry's cells count in."""
        return 4 * lanes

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

            self._fill(b, channels, codes_of, store)

    def _fill(
        self, b: Builder, channels: Int, codes_of: Callable[..., Any], store: Callable[..., None]
    ) -> None:
        """Fill one row of the patch. Spare slots repeat the last channel, with weights of zero."""
        slots = self.channels_in_a_cell
        with b.range(0, (channels + (slots - 1)) // slots) as plane:
            rows = [codes_of((plane * slots + n).at_most(channels - 1)) for n in range(slots)]
            store(plane, [self._in_slots(codes) for codes in zip(*rows, strict=True)])

    def _in_slots(self, codes: Any) -> Lanes:
        return reduce(or_, (code << n * self.dot.slot_bits for n, code in enumerate(codes)))

    def _start(self, b: Builder, args: Any, block: Int, group: Int, saved: Pointer) -> Vectors:
        """The sums: at first what takes the zero point back out, later what the last block left."""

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
            unit = self.cell_unit(b.lanes)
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
