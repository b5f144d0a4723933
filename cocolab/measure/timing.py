"""Timing several contenders fairly on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from cocolab.progress import checkpoint, track

Name = TypeVar("Name", bound=Hashable)

TURN_SECONDS = 0.1  # a contender's turn in a round; a slow one still makes one call
_NAP_SECONDS, _MOST_NAPS = 0.01, 100


@dataclass(frozen=True)
class Timing:
    """A contender's milliseconds in each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """The distance between the quartiles, in milliseconds."""
        if len(self.rounds) < 2:
            return math.nan
        low, _, high = statistics.quantiles(self.rounds, method="inclusive")
        return high - low

    @property
    def unsteady(self) -> bool:
        return self.spread > self.median / 3


def race(
    contenders: Mapping[Name, Callable[[], object]],
    rounds: int,
    *,
    turn_seconds: float = TURN_SECONDS,
) -> dict[Name, Timing]:
    """Contenders take turns, so that a slow spell of the machine falls on all of them."""
    for contender in contenders.values():
        contender()
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in track(range(rounds), "Timing"):
        for name, contender in contenders.items():
            checkpoint()
            _wait_for_quiet()
            times[name].append(_turn(contender, turn_seconds))
    return {name: Timing(tuple(taken)) for name, taken in times.items()}


def _turn(contender: Callable[[], object], seconds: float) -> float:
    contender()  # wakes its threads and refills the caches
    taken: list[float] = []
    while not taken or sum(taken) < seconds:
        start = time.perf_counter()
        contender()
        taken.append(time.perf_counter() - start)
    return 1e3 * statistics.median(taken)


def _wait_for_quiet() -> None:
    """Thread pools spin for a while after their work, and would slow the next contender."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


@cache
def cpu_name() -> str:
    import cpuinfo
    import llvmlite.binding as llvm

    return f"{cpuinfo.get_cpu_info().get('brand_raw', 'Unknown CPU')} ({llvm.get_host_cpu_name()})"
