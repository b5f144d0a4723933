"""Runs a student's code in this process, with a time limit and with its failures put in words."""

import ctypes
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cocolab.course import worker
from cocolab.errors import Error

MOST_CHARACTERS = 1200  # of a message or a value that is shown


class TimeIsUp(BaseException):
    """Raised by `time_limit`. It is no `Exception`, so that a loop cannot catch it by accident."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `TimeIsUp` in the block once the time is up. Compiled code cannot be stopped so."""
    whom = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeIsUp)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, whom)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def patiently(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with a failure or an endless loop of Python as a cocolab error."""
    try:
        with time_limit(worker.SECONDS):
            return function(*arguments)
    except TimeIsUp:
        raise Error(worker.ENDLESS) from None
    except Error:
        raise
    except Exception as error:
        raise Error(describe_error(error)) from error


def describe_error(error: BaseException) -> str:
    """The error, with the last of the student's own lines that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "ipykernel_" in Path(frame.filename).parent.name]
    where = f" at `{own[-1].line}`" if own and own[-1].line else ""
    return f"It raised {type(error).__name__}{where}: {str(error)[:MOST_CHARACTERS]}"
