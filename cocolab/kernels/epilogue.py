"""What happens to a layer's sums on the way to memory: a residual, a clamp, a formula, rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from cocolab.graph.operators import UNBOUNDED
from cocolab.graph.windows import Pair
from cocolab.kernels.builder import Builder, Int, Vector, Vectors
from cocolab.kernels.codes import RESTORING_COLUMNS, ROUNDING_COLUMNS, restored, rounded, word_of
from cocolab.kernels.dot_product import Dot, load_integers
from cocolab.kernels.layout import Stored
from cocolab.kernels.vector_math import Instruction, evaluated, on_levels
from cocolab.kernels.vectors import Lanes
from cocolab.storage.integers import LARGEST_ACTIVATION, Levels

Clamp = tuple[float, float] | None
NO_TABLE = np.zeros(0, np.float32)
# What an operand of an activation is: the layer's own output, the tensor that is given as its
# residual, or a constant with a number for each filter.
Role = Literal["output", "residual", "number"]


class Activation(NamedTuple):
    """An element-wise formula of a layer's outputs. If it reads the residual, that is not added."""

    roles: tuple[Role, ...]
    formula: tuple[Instruction, ...]
    numbers: np.ndarray  # [filter, operand]


def epilogue_arguments(
    clamp: Clamp,
    result: Stored,
    residual: Stored | None,
    activation: Activation | None = None,
    sum_levels: Levels | None = None,
) -> dict[str, Any]:
    """The arguments that every kernel with an epilogue has, for the first slice of the batch."""
    arguments = clamp_arguments(clamp) | {
        "result": result.place(),
        "result_stride": result.layout.channel_stride,
        "result_pitch": result.layout.row_stride,
        "residual": (residual or result).place(),
        "has_residual": residual is not None,
    }
    if activation:
        arguments["activation"] = activation.numbers
    if result.coding:
        arguments["rounding"] = result.coding.rounding(None if activation else clamp)
    if residual and residual.coding:
        arguments["restoring"] = residual.coding.restoring()
    if sum_levels:
        scale, low = sum_levels.scale, -sum_levels.zero_point
        numbers = [1 / scale, low, low + LARGEST_ACTIVATION, scale]
        arguments["sum_levels"] = np.array(numbers, np.float32)
    return arguments


def clamp_arguments(clamp: Clamp) -> dict[str, Any]:
    low, high = clamp or UNBOUNDED
    return {
        "clamp": np.array((low, high), np.float32),
        "clamped_sides": 2 if high < math.inf else int(low > -math.inf),
    }


@dataclass(frozen=True)
class Epilogue:
    """The part of a kernel that finishes its sums. A tensor of floats has no `Dot`."""

    result: Dot | None = None
    residual: Dot | None = None
    rounds_sums: bool = False  # before the residual is added, as a QDQ file does
    roles: tuple[Role, ...] = ()  # these two: see `Activation`
    formula: tuple[Instruction, ...] = ()

    @classmethod
    def for_tensors(
        cls,
        result: Stored,
        residual: Stored | None,
        activation: Activation | None = None,
        sum_levels: Levels | None = None,
    ) -> "Epilogue":
        written, added = (x.coding.dot if x and x.coding else None for x in (result, residual))
        return cls(written, added, sum_levels is not None, *activation[:2] if activation else ())

    @property
    def width(self) -> int:
        """How many filters share a plane of the result, and so must be stored together."""
        return self.result.width if self.result else 1

    @property
    def can_overwrite_residual(self) -> bool:
        return self.result == self.residual

    def store(
        self, b: Builder, args: Any, first: Int, sums: list[Vectors], places: Sequence[Int]
    ) -> None:
        """Finish and store `sums[f][n]`, which is filter `first + f` at `places[n]` in its plane.

        The last group may not be full. Its spare filters go first, and are overwritten.
        """
        filters = [(first + f).at_most(args.filters - 1) if f else first for f in range(len(sums))]
        if self.rounds_sums:
            sums = [_on_levels(b, args, own) for own in sums]
        totals = [total for own in sums for total in own]
        if "residual" not in self.roles:
            totals = self._with_residual(b, args, filters, totals, places)
        if self.result is None or self.formula:  # or else rounding clamps them
            totals = _clamped(b, args, totals)
        if self.formula:
            totals = self._activated(b, args, filters, totals, places)
        by_filter = [totals[f * len(places) :][: len(places)] for f in range(len(sums))]
        for f in reversed(range(0, len(sums), self.width)):
            plane = args.result + filters[f] // self.width * args.result_stride
            own = slice(f, f + self.width)
            words = self._words(b, args, filters[f], by_filter[own])
            for place, word in zip(places, words, strict=True):
                b.store(plane + place, word)

    def _words(self, b: Builder, args: Any, first: Int, totals: list[Vectors]) -> Vectors:
        """What to store in one plane."""
        if self.result is None:
            return totals[0]
        rows = args.rounding + first // self.width * (self.width * ROUNDING_COLUMNS)
        codes = [rounded(b, own, rows + n * ROUNDING_COLUMNS) for n, own in enumerate(totals)]
        return [word_of(self.result, slots) for slots in zip(*codes, strict=True)]

    def _activated(
        self, b: Builder, args: Any, filters: list[Int], totals: Vectors, places: Sequence[Int]
    ) -> Vectors:
        """One vector at a time. Left to itself, LLVM would start all, and run out of registers."""

        def operand(number: int, f: Int, place: Int, total: Vector) -> Vector:
            if self.roles[number] == "number":
                return b.splat(args.activation[f * len(self.roles) + number])
            if self.roles[number] == "residual":
                return b.load(args.residual + f * args.result_stride + place)
            return b.opaque(total)

        def activated(*output: Any) -> Vector:
            operands = [Lanes(b, operand(n, *output)) for n in range(len(self.roles))]
            return b.opaque(evaluated(self.formula, operands).value)

        return [activated(*at, x) for at, x in zip(product(filters, places), totals, strict=True)]

    def _with_residual(
        self, b: Builder, args: Any, filters: list[Int], totals: Vectors, places: Sequence[Int]
    ) -> Vectors:
        count = len(filters)
        each = list(zip(product(range(count), places), totals, strict=True))
        if dot := self.residual:
            # A group of whole planes starts one, so its slots are known while generating.
            known = count % dot.width == 0
            slots = [f % dot.width if known else filters[f] % dot.width for f in range(count)]
            planes = [filters[f - f % dot.width * known] // dot.width for f in range(count)]
            starts = [args.residual + plane * args.result_stride for plane in planes]
            rows = [args.restoring + plane * (dot.width * RESTORING_COLUMNS) for plane in planes]
            return [
                restored(
                    dot,
                    load_integers(b, starts[f] + place),
                    slots[f],
                    rows[f] + slots[f] * RESTORING_COLUMNS,
                    total,
                )
                for (f, place), total in each
            ]

        def added() -> Vectors:
            starts = [args.residual + number * args.result_stride for number in filters]
            return [b.add(total, b.load(starts[f] + place)) for (f, place), total in each]

        if args.residual is None:
            return totals
        return b.switch(args.has_residual > 0, [lambda: totals, added])


def _on_levels(b: Builder, args: Any, totals: Vectors) -> Vectors:
    levels = [Lanes(b, b.splat(args.sum_levels[n])) for n in range(4)]
    return [on_levels(Lanes(b, total), *levels).value for total in totals]


def _clamped(b: Builder, args: Any, totals: Vectors) -> Vectors:
    """The totals within the layer's bounds. An absent bound costs nothing."""

    def bounded(limit: Callable[..., Vector], sides: int) -> Vectors:
        bounds = [b.splat(args.clamp[side]) for side in range(sides)]
        return [limit(total, *bounds) for total in totals]

    cases = [partial(bounded, b.at_least, 1), partial(bounded, b.clamp, 2)]
    return b.switch(args.clamped_sides, [lambda: totals, *cases])


def pooled(b: Builder, sums: dict[Pair, Vector]) -> dict[Pair, Vector]:
    """The largest of each 2x2 square of outputs."""
    squares: dict[Pair, Vectors] = {}
    for (row, col), total in sums.items():
        squares.setdefault((row // 2, col // 2), []).append(total)
    return {place: b.largest(square) for place, square in squares.items()}
