"""How long this process's threads waited for a core while they did some work."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from cocolab.support.cores import usable_cores

Result = TypeVar("Result")

_TASKS = Path("/proc/self/task")
_WAKING_SECONDS = 1e-4  # a thread may wait this long even for an idle core
_TICK_SECONDS = 0.016  # the coarsest step in which a system counts its cores' time
_NEGLIGIBLE = 0.1  # of the calling thread's running time
_POLL_SECONDS, _MOST_POLLS = 0.001, 200


class Contention(NamedTuple):
    lost: float  # the waiting of all threads, as a share of the time that the work took
    alone: bool  # the calling thread did all of it and never slept, so its CPU time is the work's


class SchedStat(NamedTuple):
    """What Linux's scheduler has counted for one thread. A quota's throttling counts as waiting."""

    ran: float = 0.0
    waited: float = 0.0
    slices: int = 0  # how often it was given a core

    def since(self, earlier: "SchedStat") -> "SchedStat":
        return SchedStat(
            self.ran - earlier.ran, self.waited - earlier.waited, self.slices - earlier.slices
        )

    @property
    def lost(self) -> float:
        return max(0.0, self.waited - self.slices * _WAKING_SECONDS)


def watched(work: Callable[[], Result]) -> tuple[Result, Contention]:
    """What `work` gives, and how much other processes were in its way."""
    if _schedstat(threading.get_native_id()).slices:
        return _by_thread(work)
    return _by_machine(work)


def _by_thread(work: Callable[[], Result]) -> tuple[Result, Contention]:
    caller, before = threading.get_native_id(), _other_threads()
    own, start = _schedstat(caller), time.perf_counter()
    own_start, all_start = time.thread_time(), time.process_time()
    result = work()
    ran, all_ran = time.thread_time() - own_start, time.process_time() - all_start
    wall, own = time.perf_counter() - start, _schedstat(caller).since(own)
    others = [now.since(before.get(thread, SchedStat())) for thread, now in _up_to_date().items()]
    lost = own.lost + sum(other.lost for other in others)
    # More threads than cores wait for each other, which is part of what is being timed.
    unused = usable_cores() * wall - all_ran
    slept, helped = wall - ran - own.waited, sum(other.ran + other.waited for other in others)
    return result, Contention(min(lost, unused) / wall, max(slept, helped) < _NEGLIGIBLE * ran)


def _by_machine(work: Callable[[], Result]) -> tuple[Result, Contention]:
    """Judges contention without threads' statistics: others are in the way if no core is idle."""
    before, start, own_start = psutil.cpu_times(), time.perf_counter(), time.process_time()
    result = work()
    ran, wall = time.process_time() - own_start, time.perf_counter() - start
    after = psutil.cpu_times()
    busy = after.user + after.system - before.user - before.system
    lost = min(busy - ran, wall - (after.idle - before.idle)) - _TICK_SECONDS
    return result, Contention(max(0.0, lost) / wall, alone=False)


def _up_to_date() -> dict[int, SchedStat]:
    """The other threads' statistics, once each that wants a core has had one. A wait is counted
    only when it ends."""
    queued = {t: stat for t, stat in _other_threads().items() if _is_runnable(t)}
    for _ in range(_MOST_POLLS):
        queued = {t: old for t, old in queued.items() if _schedstat(t) == old and _is_runnable(t)}
        if not queued:
            break
        time.sleep(_POLL_SECONDS)
    return _other_threads()


def _other_threads() -> dict[int, SchedStat]:
    threads = {int(task.name) for task in _TASKS.iterdir()} - {threading.get_native_id()}
    return {thread: stat for thread in threads if (stat := _schedstat(thread)).slices}


def _schedstat(thread: int) -> SchedStat:
    ran, waited, slices = map(int, _read(thread, "schedstat").split() or (0, 0, 0))
    return SchedStat(ran / 1e9, waited / 1e9, slices)


def _is_runnable(thread: int) -> bool:
    return _read(thread, "stat").rpartition(b") ")[2].startswith(b"R")


def _read(thread: int, name: str) -> bytes:
    """A thread's file in /proc. It is empty if the thread has ended or the system has none."""
    with suppress(OSError):
        return (_TASKS / str(thread) / name).read_bytes()
    return b""
