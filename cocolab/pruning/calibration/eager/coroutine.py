"""A function that can stop half-way, as a generator can, from however deep inside its calls."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

Item = TypeVar("Item")


class _Closed(BaseException):
    """Unwinds a closed coroutine. It is no `Exception`, so the work's handlers let it through."""


class Coroutine(Generic[Item]):
    """Runs `work(pause)` on a thread of its own, but only while its caller waits in `advance`."""

    def __init__(self, work: Callable[[Callable[[Item], None]], None]) -> None:
        self._resumes = SimpleQueue[bool]()
        self._yields = SimpleQueue[Item | BaseException | None]()
        self._ended = False
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def advance(self) -> Item | None:
        """Runs on to the next `pause` and returns its item, or None once the work has returned."""
        if self._ended:
            return None
        self._resumes.put(True)
        item = self._yields.get()
        self._ended = item is None or isinstance(item, BaseException)
        if isinstance(item, BaseException):
            raise item
        return item

    def close(self) -> None:
        """Give up the rest of the work."""
        self._resumes.put(False)
        self._thread.join()

    def _run(self, work: Callable[[Callable[[Item], None]], None]) -> None:
        try:
            self._wait()
            work(self._pause)
            self._yields.put(None)
        except _Closed:
            pass
        except BaseException as error:
            self._yields.put(error)

    def _pause(self, item: Item) -> None:
        self._yields.put(item)
        self._wait()

    def _wait(self) -> None:
        if not self._resumes.get():
            self._resumes.put(False)  # for any later pause, on the way out
            raise _Closed
