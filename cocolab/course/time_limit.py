"""Ends an endless loop of Python in this process, on any system."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class TimeIsUp(BaseException):
    """Not an `Exception`, so that the loop cannot catch it by accident."""


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Raises `TimeIsUp` in the block once the time is up. Compiled code cannot be stopped so."""
    whom = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeIsUp)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, whom)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
