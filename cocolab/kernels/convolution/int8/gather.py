"""The int8 method whose slots hold any columns that a block of filters keeps.

A cell holds one code, and zeros in its other slots, so that an OR in the innermost loop joins
cells. The first part of the channels has its codes in the first slot, and so on. Where an entry
needs a code in another slot, it loads the cell from a byte or two to one side.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer
from cocolab.kernels.convolution.int8.direct import IntegerConvolution, SingleCodesConvolution
from cocolab.kernels.convolution.int8.method import IntegerMethod
from cocolab.kernels.convolution.int8.packing import Block
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.dot_product import SDOT, splat_integer
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.targets import Target
from cocolab.kernels.vectors import Lanes
from cocolab.storage import Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.rows import stack_filters

_GATHERED_BYTES = 2**16  # as far as an entry's cells can count


@dataclass(frozen=True, kw_only=True)
class GatherConvolution(SingleCodesConvolution):
    @property
    def cells_joined(self) -> int:
        return self.dot.width

    @property
    def margin(self) -> int:
        return 1

    def cell_unit(self, lanes: int) -> int:
        return 1

    def _copy(
        self, b: Builder, args: Any, source: Pointer, first: Int, channels: Int, top: Int, left: Int
    ) -> None:
        super()._copy(b, args, source, first, channels, top, left)
        for vector in (0, self.patch_vectors(channels) - 1):
            b.store(b.scratch + vector * b.lanes, b.splat(0.0))

    def _cell(self, code: Lanes, channel: Int, channels: Int) -> Lanes:
        part = (channels + (self.dot.width - 1)) // self.dot.width
        return code << splat_integer(code.b, (channel // part * self.dot.slot_bits).value)


class GatherMethod(IntegerMethod):
    name, generator = "gather", GatherConvolution

    def suits(self, layer: Layer) -> bool:
        return layer.entry_filters > 1

    def entries(self, storage: Storage, filters: int, width: int) -> float:
        return storage.weight.size / (storage.shape[0] * width)

    def overhead(self, schedule: Schedule) -> float:
        return 1.5

    def spare_registers(self, target: Target) -> int:
        """One for the operand that passes, and one for a cell. NEON cannot OR from memory."""
        return 5 if target.dot == SDOT else 2

    def most_channels(self, layer: Layer, tile: Schedule, target: Target, vectors: float) -> int:
        reach = _GATHERED_BYTES // (4 * target.lanes) - 2 * self.kernel(layer, tile).margin
        return super().most_channels(layer, tile, target, min(vectors, reach))

    def block(self, codes: np.ndarray, kernel: IntegerConvolution, lanes: int) -> Block:
        """Cut a group's columns into equal runs, one for each slot. Cells count in bytes."""
        width, slot_bytes = kernel.dot.width, kernel.dot.slot_bits // 8
        stacked = stack_filters(codes, kernel.filters)
        kept = stacked.any(axis=1)
        groups, columns = np.nonzero(kept)
        counts = kept.sum(axis=1)
        entries = -(-counts // width)
        slot, turn = np.divmod(
            np.arange(len(groups)) - running_total(counts)[groups], entries[groups]
        )
        entry = running_total(entries)[groups] + turn

        slots = np.zeros((entries.sum(), kernel.filters, width), np.int8)
        slots[entry, :, slot] = stacked[groups, :, columns]
        read = np.zeros((len(slots), width), np.int64)  # a spare slot reads column 0, to no effect
        read[entry, slot] = columns
        channel, tap = np.divmod(read, codes.shape[2])
        sideways = channel // ceil_div(codes.shape[1], width) - np.arange(width)
        vectors = kernel.margin + kernel.cell_of(channel, tap)
        return Block(slots, (4 * lanes * vectors + slot_bytes * sideways).ravel(), entries)
