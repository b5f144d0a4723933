"""Activations as 8-bit codes, with those of several channels in the slots of one 32-bit word.

A word lies where a float would, so a tensor of codes is a tensor with fewer planes, and whatever
only moves floats about moves it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from llvmlite import ir

from cocolab.graph.node import Shape
from cocolab.graph.operators import UNBOUNDED
from cocolab.kernels.builder import I8, Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.dot_product import Dot, splat_integer
from cocolab.kernels.vectors import Lanes
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.integers import (
    LARGEST_ACTIVATION,
    Levels,
    codes_and_scales,
    with_gains,
)

# From here on floats are whole numbers, so adding this rounds, and leaves a code in the low byte.
_ROUNDER = 2.0**23
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
ROUNDING_COLUMNS, RESTORING_COLUMNS = 4, 2


@dataclass(frozen=True)
class Coding:
    """How one tensor is held as codes."""

    dot: Dot
    levels: Levels
    channels: tuple[int, ...]  # the one in each slot of each plane

    @classmethod
    def of(cls, dot: Dot, levels: Levels, weight: Shape, groups: int = 1) -> "Coding":
        """How a layer with a weight of this shape wants its input.

        Each group starts a plane. Its spare slots go by its last channel's number, but meet only
        zero weights, and so may hold anything. A depthwise layer has a slot for each filter.
        """
        channels = np.arange(groups * weight[1]).reshape(groups, -1)
        if groups > 1 and weight[1] == 1:
            channels = channels.T.repeat(weight[0] // groups, axis=1)
        filled = np.pad(channels, ((0, 0), (0, -channels.shape[1] % dot.width)), "edge")
        return cls(dot, levels, tuple(filled.ravel().tolist()))

    @property
    def planes(self) -> int:
        return len(self.channels) // self.dot.width

    @property
    def is_in_order(self) -> bool:
        """Whether slot n holds channel n, as an epilogue would write it."""
        return self == Coding.of(self.dot, self.levels, (1, self.channels[-1] + 1))

    @property
    def zero_word(self) -> int:
        """The word that stands for zeros, and so for padding."""
        return _in_each_slot(self.levels.zero_point ^ self.dot.offset, self.dot)

    def rounding(self, clamp: tuple[float, float] | None = None) -> np.ndarray:
        """For each slot, the row that `rounded` reads. A clamp only narrows the codes' range."""
        zero_point, factors = self.levels.zero_point, self._reciprocals()
        ends = [np.rint(factors * end + zero_point) for end in clamp or UNBOUNDED]
        codes = np.clip([np.full_like(factors, zero_point), *ends], 0, LARGEST_ACTIVATION)
        return np.column_stack([factors, *(codes + _ROUNDER)]).astype(np.float32)

    def restoring(self) -> np.ndarray:
        """For each slot, the row that `restored` reads."""
        steps = 1 / self._reciprocals()
        zeros = np.full_like(steps, self.levels.zero_point + _ROUNDER)
        return np.column_stack([zeros, steps]).astype(np.float32)

    def _reciprocals(self) -> np.ndarray:
        each = np.broadcast_to(self.levels.reciprocals, self.channels[-1] + 1)
        return each[list(self.channels)].astype(np.float64)


@once_for_each_weight
def rounded_weight(storage: Storage, gains: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The weight's codes, in its own shape, and each filter's scale."""
    codes, scales = codes_and_scales(with_gains(storage.to_dense(), gains))
    return codes, scales.ravel()


def scaling_arguments(
    codes: np.ndarray, scales: np.ndarray, coding: Coding, group: int
) -> dict[str, Any]:
    """The padding's word, each filter's first sum, and the worth of a unit of its sums."""
    spare, levels = (0, -len(codes) % group), coding.levels
    starts = (coding.dot.offset - levels.zero_point) * codes.reshape(len(codes), -1).sum(axis=1)
    return {
        "zero_word": coding.zero_word,
        "starts": np.pad(starts.astype(np.int32), spare),
        "scales": np.pad(scales * np.float32(levels.scale), spare),
    }


def rounded(
    b: Builder, values: Vectors, row: Pointer, factors: Vector | None = None
) -> list[Lanes]:
    """Each float's code, in the low byte. A tie goes to the even code, and NaN to the lowest.

    `factors` stand in for the row's, where the lanes hold different channels.
    """
    factor, offset, low, high = (Lanes(b, b.splat(row[n])) for n in range(ROUNDING_COLUMNS))
    factor = factor if factors is None else Lanes(b, factors)
    codes = [Lanes(b, value).multiply_add(factor, offset) for value in values]
    bits = [(code > low).choose(code, low).bits().value for code in codes]
    # Positive floats are in the order of their bits, and more units can compare integers.
    least, top = f"llvm.smin.v{b.lanes}i32", high.bits().value
    return [Lanes(b, b.intrinsic(least, top.type, [code, top])) for code in bits]


def word_of(dot: Dot, codes: Sequence[Lanes]) -> Vector:
    """Join what `rounded` gave for each slot. A shift pushes the rest of a float's bits out."""
    slots = [code << n * dot.slot_bits if n else code & 0xFF for n, code in enumerate(codes)]
    return unsigned(dot, reduce(or_, slots)).from_bits().value


def unsigned(dot: Dot, word: Lanes) -> Lanes:
    """Turn codes from the form that the dot product takes into 0 to 255, or back."""
    return word ^ _in_each_slot(dot.offset, dot) if dot.offset else word


def in_slot(dot: Dot, word: Lanes, slot: Int | int) -> Lanes:
    """The byte in one slot."""
    bits = slot * dot.slot_bits
    return (word >> (splat_integer(word.b, bits.value) if isinstance(bits, Int) else bits)) & 0xFF


def restored(dot: Dot, word: Lanes, slot: Int | int, row: Pointer, total: Vector) -> Vector:
    """`total` plus the float that a slot stands for."""
    b = word.b
    zero, step = (Lanes(b, b.splat(row[n])) for n in range(RESTORING_COLUMNS))
    code = (in_slot(dot, unsigned(dot, word), slot) | _ROUNDER_BITS).from_bits()
    return (code - zero).multiply_add(step, Lanes(b, total)).value


def largest_bytes(word: Lanes, other: Lanes) -> Lanes:
    b = word.b
    kind = ir.VectorType(I8, 4 * b.lanes)
    pair = [b.code.bitcast(each.value, kind) for each in (word, other)]
    largest = b.intrinsic(f"llvm.umax.v{kind.count}i8", kind, pair)
    return Lanes(b, b.code.bitcast(largest, word.value.type))


def _in_each_slot(byte: int, dot: Dot) -> int:
    return int(np.full(dot.width, byte, f"uint{dot.slot_bits}").view(np.int32)[0])
