"""The depthwise convolution in int8.

A word holds several channels, and each has its own sums. A weight is a word with zeros in all but
its channel's slot, so a dot product picks that channel out, and nothing is unpacked.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import Builder, Int, Vector, Vectors
from cocolab.kernels.codes import rounded_weight, scaling_arguments
from cocolab.kernels.convolution.depthwise import Depthwise, DepthwiseMethod
from cocolab.kernels.convolution.int8.direct import first_sums, scaled, zero_words
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.kernel import MOST_SUMS
from cocolab.kernels.layout import Stored
from cocolab.kernels.targets import Target
from cocolab.kernels.vectors import Lanes
from cocolab.storage import Storage


@dataclass(frozen=True, kw_only=True)
class IntegerDepthwise(Depthwise):
    dot: Dot
    has_zero_word: bool  # that is not all zero bits

    @property
    def filters(self) -> int:
        return self.dot.width

    def _start(self, b: Builder, args: Any, first: Int) -> Vectors:
        return first_sums(b, args, first, self.filters, self.outputs)

    def _padding(self, b: Builder, args: Any) -> Vector | None:
        return zero_words(b, args) if self.has_zero_word else None

    def _multiply_add(self, b: Builder, value: Vector, weight: Vector, total: Vector) -> Vector:
        return self.dot.add(b, total, Lanes(b, value).bits().value, Lanes(b, weight).bits().value)

    def _outputs(self, b: Builder, args: Any, first: Int, sums: Vectors) -> Vectors:
        return scaled(b, args, first, self.filters, sums)


class IntegerDepthwiseMethod(DepthwiseMethod):
    name, generator, is_int8 = "depthwise_int8", IntegerDepthwise, True

    def longest_strip(self, window: Window, target: Target) -> int:
        """Its sums leave room for a cell, a weight, a product, the padding and two masks."""
        return min(target.registers - 6, MOST_SUMS) // target.dot.width

    def writes_codes(self, layer: Layer, width: int) -> bool:
        return True

    def generator_fields(self, layer: Layer) -> dict[str, Any]:
        return {"dot": layer.dot, "has_zero_word": layer.coding.zero_word != 0}

    def planes(self, layer: Layer, source: Stored) -> np.ndarray:
        return np.arange(source.layout.shape[1])

    def weights(self, layer: Layer, storage: Storage) -> tuple[np.ndarray, dict[str, Any]]:
        coding = layer.coding
        dot, (codes, scales) = coding.dot, rounded_weight(storage, coding.levels.gains)
        padded = np.pad(codes, [(0, -len(codes) % dot.width), (0, 0), (0, 0), (0, 0)])
        slots = np.eye(dot.width, dtype=np.int8)[np.arange(len(padded)) % dot.width]
        words = (padded[..., None] * slots[:, None, None, None]).astype(f"int{dot.slot_bits}")
        return words.view(np.float32)[..., 0], scaling_arguments(codes, scales, coding, dot.width)
