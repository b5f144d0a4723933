"""The int8 method for a first layer of three colours and stride 2, whose words have a slot spare.

In each 2x2 square of pixels, the last gives one of its colours to each of the other three. The
stride keeps every window on the same squares, so a 7x7 window takes 40 words, and not 49.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer
from cocolab.kernels.codes import in_slot
from cocolab.kernels.convolution.direct_method import LARGEST_PATCH
from cocolab.kernels.convolution.int8.channels import by_channels
from cocolab.kernels.convolution.int8.dense import DenseMethod
from cocolab.kernels.convolution.int8.direct import IntegerConvolution
from cocolab.kernels.convolution.int8.packing import Block, in_cells
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Options, Problem
from cocolab.kernels.dot_product import load_integers
from cocolab.kernels.targets import Target
from cocolab.storage import Storage

_COLOURS = 3
_TAKERS = ((-1, -1), (-1, 0), (0, -1))  # of each colour, counted from the pixel that gives it


@dataclass(frozen=True, kw_only=True)
class StemConvolution(IntegerConvolution):
    def _copy(
        self, b: Builder, args: Any, source: Pointer, first: Int, channels: Int, top: Int, left: Int
    ) -> None:
        super()._copy(b, args, source, first, channels, top, left)
        dot, patch = self.dot, self.patch
        spare_bit = 32 - dot.slot_bits

        def word(pixel: Pointer, slot: int, row: int = 0, col: int = 0) -> Pointer:
            return pixel + (slot // dot.width * patch.cells + row * patch.width + col) * b.lanes

        with b.range(0, len(patch.down.sources) // 2) as row, b.range(0, patch.width // 2) as col:
            giver = b.scratch + ((2 * row + 1) * patch.width + 2 * col + 1) * b.lanes
            for colour, step in enumerate(_TAKERS):
                code = in_slot(dot, load_integers(b, word(giver, colour)), colour % dot.width)
                taker = word(giver, _COLOURS, *step)
                own = load_integers(b, taker) & 2**spare_bit - 1
                b.store(taker, (own | code << spare_bit).value)


class StemMethod(DenseMethod):
    name = "stem"
    generator: ClassVar[type[IntegerConvolution]] = StemConvolution

    def suits(self, layer: Layer) -> bool:
        halves = all(w.stride == 2 and w.dilation == 1 and w.taps > 1 for w in layer.windows)
        return halves and layer.groups == 1 and layer.weight[1] == _COLOURS

    def entries(self, storage: Storage, filters: int, width: int) -> float:
        rows, cols = storage.shape[2:]
        return (rows * cols - (rows // 2) * (cols // 2)) * (_COLOURS + 1) // width

    def most_channels(self, layer: Layer, tile: Schedule, target: Target, vectors: float) -> int:
        """The colours are never cut into blocks."""
        return (
            _COLOURS if super().most_channels(layer, tile, target, LARGEST_PATCH) >= _COLOURS else 0
        )

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        return {**super().options(problem, tile, chosen), "channels": (_COLOURS,)}

    def block(self, codes: np.ndarray, kernel: IntegerConvolution, lanes: int) -> Block:
        rows, cols = kernel.patch.down.window.taps, kernel.patch.across.window.taps
        slots, taps = np.pad(codes, ((0, 0), (0, 1), (0, 0))), list(range(rows * cols))
        for row, col in product(range(1, rows, 2), range(1, cols, 2)):
            taps.remove(giver := row * cols + col)
            for colour, (up, back) in enumerate(_TAKERS):
                slots[:, _COLOURS, giver + up * cols + back] = codes[:, colour, giver]
        return in_cells(by_channels(slots[:, :, taps], kernel.dot.width), np.array(taps), kernel)
