"""The int8 convolution whose lanes hold filters. Each number that it reads is a word of codes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.codes import Coding, rounded_weight
from cocolab.kernels.convolution.broadcast.kernel import Broadcast
from cocolab.kernels.convolution.broadcast.method import BroadcastMethod, is_small
from cocolab.kernels.convolution.broadcast.route import borders_of
from cocolab.kernels.convolution.int8.channels import by_channels
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.vectors import Lanes
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.rows import stack_filters


@dataclass(frozen=True)
class IntegerBroadcast(Broadcast):
    dot: Dot = field(kw_only=True)

    def _starts(self, args: Any, group: Int, border: Int, filters: int) -> Pointer:
        return args.starts + (group * args.borders + border) * filters

    def _multiply_add(self, b: Builder, value: Vector, weights: Vector, total: Vector) -> Vector:
        return self.dot.add(b, total, *(Lanes(b, each).bits().value for each in (value, weights)))

    def _outputs(self, b: Builder, args: Any, first: Int, totals: Vectors) -> Vectors:
        scale, bias = b.load(args.scales + first), b.load(args.bias + first)
        return [b.multiply_add(Lanes(b, total).to_float().value, scale, bias) for total in totals]


class IntegerBroadcastMethod(BroadcastMethod):
    name, generator = "broadcast", IntegerBroadcast
    is_int8, is_substitute, fitted = True, False, 0.92

    def suits(self, layer: Layer) -> bool:
        return is_small(layer)

    def is_native(self, layer: Layer) -> bool:
        return layer.is_dense

    def kernel(self, layer: Layer, schedule: Schedule) -> IntegerBroadcast:
        assert layer.dot is not None
        return IntegerBroadcast(pixels=schedule.cols, vectors=schedule.rows, dot=layer.dot)

    def weights(
        self, layer: Layer, storage: Storage, group: int
    ) -> tuple[np.ndarray, dict[str, Any]]:
        coding, borders = layer.coding, borders_of(layer.windows, layer.input[2:])
        words, tap_sums, scales = _packed(storage, coding, group)
        sums = np.stack([tap_sums[:, list(border)].sum(axis=1) for border in borders], axis=1)
        return words, {
            "scales": np.pad(scales * np.float32(coding.levels.scale), (0, -len(scales) % group)),
            "starts": ((coding.dot.offset - coding.levels.zero_point) * sums).astype(np.int32),
        }


@once_for_each_weight
def _packed(storage: Storage, coding: Coding, filters: int) -> tuple[np.ndarray, ...]:
    """The words `[group, tap, plane, filter]`, their sums over the planes, and the scales."""
    codes, scales = rounded_weight(storage, coding.levels.gains)
    codes, dot = codes.reshape(*codes.shape[:2], -1), coding.dot
    slots = by_channels(codes, dot.width).astype(f"int{dot.slot_bits}", order="C")
    words = stack_filters(slots.view(np.int32), filters)
    words = words.reshape(*words.shape[:2], *slots.shape[1:3]).transpose(0, 3, 2, 1)
    sums = stack_filters(codes.sum(axis=1, dtype=np.int32), filters).transpose(0, 2, 1)
    return np.ascontiguousarray(words).view(np.float32), sums, scales
