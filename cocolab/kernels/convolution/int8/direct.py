"""The convolution in int8. It reads codes, its sums are int32, and the epilogue scales them.

An entry is one dot product for each filter and output. Here a lane's slots hold neighbouring
channels, as the input's words do. A method that fills them in another way has a subclass.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from cocolab.kernels.builder import F32, I8, Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.codes import in_slot
from cocolab.kernels.convolution.direct import WEIGHTS_AHEAD, Convolution
from cocolab.kernels.dot_product import Dot, load_integers, splat_integer
from cocolab.kernels.vectors import Lanes


@dataclass(frozen=True, kw_only=True)
class IntegerConvolution(Convolution):
    dot: Dot

    @property
    def channels_in_a_plane(self) -> int:
        return self.dot.width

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
        planes = (channels + (self.dot.width - 1)) // self.dot.width
        self.patch.emit_copy(b, args, source, planes, top, left, zero_words(b, args))

    def _start(self, b: Builder, args: Any, block: Int, group: Int, saved: Pointer) -> Vectors:
        """The sums: at first what takes the zero point back out, later what the last block left."""

        def afresh() -> Vectors:
            return first_sums(b, args, args.first_filters[group], self.filters, len(self.outputs))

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
            unit = self.cell_unit(b.lanes) if self.packed else 4 * args.source_stride
            columns = [patch + cells[entry * joined + n] * unit for n in range(joined)]
            weights, sums = args.weights + entry * self.filters, list(sums)
            b.prefetch(weights + WEIGHTS_AHEAD, 1)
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
        values = scaled(b, args, args.first_filters[group], self.filters, sums)
        return super()._finish(b, args, group, top, left, values)


@dataclass(frozen=True, kw_only=True)
class SingleCodesConvolution(IntegerConvolution):
    """The base of the generators that take the input's words apart, one channel to a cell."""

    @property
    def channels_in_a_cell(self) -> int:
        return 1

    def _copy(
        self, b: Builder, args: Any, source: Pointer, first: Int, channels: Int, top: Int, left: Int
    ) -> None:
        width = self.dot.width
        with (
            self.patch.each_row(b, args, top, left, zero_words(b, args)) as (row, read),
            b.range(0, channels) as channel,
        ):
            words = read(args.source + (first + channel) // width * args.source_stride)
            start = channel * self.patch.cells + row * self.patch.width + self.margin
            for col, word in enumerate(words):
                code = in_slot(self.dot, Lanes(b, word).bits(), (first + channel) % width)
                cell = self._cell(code, channel, channels)
                b.store(b.scratch + (start + col) * b.lanes, cell.value)

    def _cell(self, code: Lanes, channel: Int, channels: Int) -> Lanes:
        """What the patch holds for a code, of one of the block's channels."""
        return code


def zero_words(b: Builder, args: Any) -> Vector:
    return splat_integer(b, args.zero_word.value).from_bits().value


def first_sums(b: Builder, args: Any, first: Int, filters: int, outputs: int) -> Vectors:
    """For each filter and output, what takes the zero point back out of its sum."""
    starts = Pointer(b.code, args.starts.address, F32) + first  # a float is loaded to all lanes
    each = [Lanes(b, b.splat(starts[f])).bits().value for f in range(filters)]
    return [start for start in each for _ in range(outputs)]


def scaled(b: Builder, args: Any, first: Int, filters: int, sums: Vectors) -> Vectors:
    """Turn the sums of so many filters into floats, with their biases."""
    values, outputs = [], len(sums) // filters
    for f in range(filters):
        scale, bias = (b.splat(table[first + f]) for table in (args.scales, args.bias))
        for total in sums[f * outputs :][:outputs]:
            values.append(b.multiply_add(Lanes(b, total).to_float().value, scale, bias))
    return values
