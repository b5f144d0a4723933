"""Winograd's methods for a layer that runs in int8."""

from dataclasses import replace
from typing import Any

import numpy as np

from cocolab.kernels.codes import rounded_weight
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Problem
from cocolab.kernels.convolution.winograd.integers import (
    IntegerWinograd,
    exactly,
    finely,
    in_pairs,
    most_sum_bits,
)
from cocolab.kernels.convolution.winograd.kernel import Winograd
from cocolab.kernels.convolution.winograd.method import SparseWinogradMethod, WinogradMethod
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layout import Layout
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight
from cocolab.storage.integers import with_gains
from cocolab.storage.rows import stack_filters


class IntegerWinogradMethod(WinogradMethod):
    """It multiplies all of U, in int16. Its sums are exact, so it needs no `fast_math`."""

    name, generator = "winograd_int16", IntegerWinograd
    is_int8, is_substitute, mixes_pixels = True, False, False

    def sides(self, layer: Layer) -> list[int]:
        sides = super().sides(layer) if layer.windows[0].stride == 1 else []
        return [side for side in sides if layer.sum_bits <= most_sum_bits(side)]

    def _spare_registers(self, target: Target) -> int:
        """One for the operand that passes, and without VNNI one for a product on its way."""
        return 1 + (not target.dot.of_halves.is_one_instruction)

    def _channels(self, layer: Layer, channels: int) -> int:
        assert layer.dot is not None
        return ceil_div(channels, layer.dot.width) * layer.dot.width // 2

    def kernel(self, layer: Layer, schedule: Schedule, **more: Any) -> Winograd:
        has_zero_point = bool(layer.levels and layer.levels.zero_point)
        return super().kernel(layer, schedule, dot=layer.dot, has_zero_point=has_zero_point, **more)

    def transformed(self, layer: Layer, storage: Storage, side: int) -> tuple[np.ndarray, dict]:
        dot, levels = layer.dot, layer.levels
        assert dot is not None and levels is not None
        if layer.square:
            whole = finely(with_gains(storage.to_dense(), levels.gains), side, levels.zero_point)
        else:
            whole = exactly(*rounded_weight(storage, levels.gains), side)
        scales = np.pad(
            whole.scales * np.float32(levels.scale), (0, -len(whole.scales) % dot.width)
        )
        scaling = {"scales": scales, "multiplier": whole.multiplier}
        return in_pairs(whole.weights, dot), scaling | {"zero_point": levels.zero_point}

    def phases(self, layer: Layer, source: Layout) -> np.ndarray:
        assert layer.dot is not None
        return super().phases(layer, source).repeat(layer.dot.width // 2, axis=0)


class SparseIntegerWinogradMethod(IntegerWinogradMethod, SparseWinogradMethod):
    """It skips a pair of neighbouring channels where both weights are zero."""

    name = "sparse_winograd_int16"

    def schedule(self, problem: Problem) -> Schedule:
        return super().schedule(_by_pairs(problem))

    def time(self, problem: Problem) -> float:
        return super().time(_by_pairs(problem))


def _by_pairs(problem: Problem) -> Problem:
    """The problem, with the zeros that share a pair with a weight counted as kept."""
    return replace(problem, layer=replace(problem.layer, kept=_multiplied(problem.storage)))


@once_for_each_weight
def _multiplied(storage: Storage) -> int:
    kept = stack_filters(storage.to_dense() != 0, storage.height)
    by_channel = kept.max(axis=1).reshape(len(kept), storage.shape[1], -1)
    pairs = by_channel[:, ::2]
    pairs[:, : storage.shape[1] // 2] |= by_channel[:, 1::2]
    return 2 * storage.height * int(np.count_nonzero(pairs))
