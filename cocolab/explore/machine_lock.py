"""A lock that keeps this process's experiments from running while one of them is timed."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cocolab.support.progress import checkpoint

_lock = threading.RLock()
_waiting: set[int] = set()  # the threads that want it


@contextmanager
def machine_lock() -> Iterator[None]:
    """Hold the machine for a measurement, so that no other study works while it is timed."""
    _waiting.add(threading.get_ident())
    try:
        while not _lock.acquire(timeout=0.1):
            checkpoint()
    finally:
        _waiting.discard(threading.get_ident())
    try:
        yield
    finally:
        _lock.release()


def yield_machine_lock() -> None:
    """Let any thread that waits for the lock have a turn. For long work that holds it."""
    if _waiting:
        _lock.release()
        try:
            time.sleep(0.02)  # a lock is not fair, and this thread would get it straight back
        finally:
            _lock.acquire()
