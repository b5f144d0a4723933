"""Reading ahead and writing behind, each on a thread with a short queue."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from cocolab.support.progress import checkpoint

Item = TypeVar("Item")
Merge = Callable[[Item, Item], Item]

DEPTH = 4
_JOIN_SECONDS = 2  # a source that blocks for longer is left to end on its own


class Prefetcher(Iterator[Item]):
    """Takes items ahead from a generator, on another thread, which also closes it.

    With `merge`, that thread never waits: it merges each item into the one that is still queued.
    """

    def __init__(self, items: Generator[Item, None, None], merge: Merge[Item] | None) -> None:
        self._merge = merge
        self._queue = deque[Item]()
        self._changed = threading.Condition()
        self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(None, self._fill, "cocolab read", [items], daemon=True)
        self._thread.start()

    def __next__(self) -> Item:
        with self._changed:
            while not self._changed.wait_for(lambda: self._queue or self._ended, 0.1):
                checkpoint()
            if self._queue:
                self._changed.notify_all()
                return self._queue.popleft()
        error, self._error = self._error, None
        raise error or StopIteration

    def close(self) -> None:
        self._end()
        self._thread.join(_JOIN_SECONDS)

    def _fill(self, items: Generator[Item, None, None]) -> None:
        try:
            for item in items:
                if not self._put(item):
                    items.close()
        except BaseException as error:
            self._error = error
        finally:
            self._end()

    def _put(self, item: Item) -> bool:
        """Queues an item, waits for room, and says whether more are wanted."""
        with self._changed:
            if self._merge and self._queue:
                item = self._merge(self._queue.pop(), item)
            self._queue.append(item)
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(self._queue) < DEPTH or self._ended)
            return not self._ended

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()


@contextmanager
def background_writer(write: Callable[[Item], None]) -> Iterator[Callable[[Item], None]]:
    """Gives a function that calls `write` on another thread. Its errors are raised on this one."""
    writes = deque[Future[None]]()

    def submit(item: Item) -> None:
        while writes and (len(writes) >= DEPTH or writes[0].done()):
            writes[0].result()
            writes.popleft()
        writes.append(thread.submit(write, item))

    thread = ThreadPoolExecutor(1, thread_name_prefix="cocolab write")
    try:
        yield submit
        for pending in writes:
            pending.result()
    finally:
        thread.shutdown(cancel_futures=True)
