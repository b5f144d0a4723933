"""Two kernels that compute nothing useful, and show how fast this machine can go."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from cocolab.kernels.builder import Builder
from cocolab.kernels.kernel import Kernel, Place

SUMS = 12


class RoofArguments(NamedTuple):
    source: Place
    turns: int


@dataclass(frozen=True)
class Roof(Kernel):
    """Each turn does `SUMS` multiply-adds: on registers alone, or each on a vector not yet read."""

    Arguments = RoofArguments

    streams: bool

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.turns
        start = [b.load(args.source + n * b.lanes) for n in range(SUMS)]

        def turn(number: Any, sums: Any) -> Any:
            if not self.streams:
                return [b.multiply_add(start[0], start[0], total) for total in sums]
            fresh = (b.load(args.source + (number * SUMS + n) * b.lanes) for n in range(SUMS))
            return [
                b.multiply_add(x, start[0], total) for x, total in zip(fresh, sums, strict=True)
            ]

        b.store(b.scratch, reduce(b.add, b.loop(first, first + args.turns, start, turn)))
