"""Progress: a bar for work that turns out to be long, or a listener that may also cancel it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


class Progress(NamedTuple):
    label: str
    done: int
    total: int | None
    is_timing: bool = False  # a listener must then do nothing that would disturb the clock


# Called with the latest progress, or with None at a checkpoint. It cancels the work by raising.
Listener = Callable[[Progress | None], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """Ends work that has passed its limit. Like Ctrl-C, it is no failure of that work."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Make this thread's first checkpoint after so many seconds raise `OutOfTime`."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's progress to the listener instead of to bars."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track(
    items: Iterable[Item], label: str, *, total: int | None = None, is_timing: bool = False
) -> Iterable[Item]:
    """The items, with a bar in a terminal or notebook once a second has passed."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if (listener := _listener.get()) is None:
        return tqdm(items, desc=label, total=total, delay=1, leave=False, disable=None)
    return _reported(items, Progress(label, 0, total, is_timing), listener)


def checkpoint() -> None:
    """A place where long work may be cancelled."""
    if time.monotonic() > _deadline.get():
        raise OutOfTime
    if (listener := _listener.get()) is not None:
        listener(None)


def _reported(items: Iterable[Item], start: Progress, listener: Listener) -> Iterator[Item]:
    for done, item in enumerate(items):
        listener(start._replace(done=done))
        yield item
