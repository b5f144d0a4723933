"""The tuner's clock, which also notices when the machine is not fit to be timed on."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from cocolab.kernels.kernel import Buffer, Place, Step
from cocolab.kernels.operators.roofline import SUMS, Roof, RoofArguments
from cocolab.kernels.targets import Target
from cocolab.measure.timing import Retakes
from cocolab.runtime.executor import Executor, Workspace
from cocolab.runtime.plan import assemble

Measured = TypeVar("Measured")

_REFERENCE_TURNS, _REFERENCE_CHUNKS = 20_000, 4  # for each thread; a fraction of a millisecond
_MOST_WARMING, _STEADY = 50, 0.02
_SLOW, _OFTEN = 1.25, 0.25


class Stopwatch:
    def __init__(self, target: Target, threads: int) -> None:
        arguments = RoofArguments(Place(Buffer(SUMS * target.lanes)), _REFERENCE_TURNS)
        loop = Step(Roof(streams=False), arguments, _REFERENCE_CHUNKS * threads, target.lanes)
        self._reference = Executor(assemble([loop], target), threads, ())
        self._workspace = Workspace(self._reference.plan, threads)
        self._paces: list[float] = []
        self._retakes = Retakes(wall_only=True)
        self._started = time.perf_counter()
        # A lone thread is timed by its own clock, which stops while another process has the core.
        # That of some systems ticks too seldom to show one run of the reference loop.
        self._by_own_clock = threads == 1 and all(self._moves_own_clock() for _ in range(3))

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def time(self, work: Callable[[], object]) -> float:
        cpu, start = time.thread_time(), time.perf_counter()
        work()
        taken, used = time.perf_counter() - start, time.thread_time() - cpu
        return min(taken, used) if self._by_own_clock else taken

    def undisturbed(self, measure: Callable[[], Measured]) -> Measured:
        """What `measure` gives, from a take that other processes had no part in."""
        return measure() if self._by_own_clock else self._retakes.take(lambda _: measure())

    def warm_up(self) -> None:
        """A core that has rested runs slowly at first. Run a fixed loop until it gains no more."""
        paces = [math.inf] * 2
        for _ in range(_MOST_WARMING):
            paces.append(self.time(self._run_reference))
            if paces[-1] > (1 - _STEADY) * paces[-3]:
                break
        self._paces.append(min(paces[-3:]))

    def complaint(self) -> str | None:
        slow = sum(pace > _SLOW * min(self._paces) for pace in self._paces)
        if slow <= _OFTEN * len(self._paces):
            return None
        return f"the cores were cold, throttled or shared at {slow} of {len(self._paces)} checks"

    def _run_reference(self) -> None:
        self._reference.walk(range(1), self._workspace)

    def _moves_own_clock(self) -> bool:
        before = time.thread_time()
        self._run_reference()
        return time.thread_time() > before
