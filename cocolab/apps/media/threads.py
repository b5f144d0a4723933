"""Reading ahead and writing behind, each on a thread with a short queue."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar

from cocolab.progress import checkpoint

Item = TypeVar("Item")
Merge = Callable[[Item, Item], Item]

DEPTH = 4
_PATIENCE_SECONDS = 2  # a source that blocks for longer is left to end on its own


def ahead(
    items: Generator[Item, None, None], merge: Merge[Item] | None = None
) -> Generator[Item, None, None]:
    """The items, made on another thread, which also closes their generator.

    With `merge`, that thread never waits: it merges each item into the one that is still queued.
    """
    queue = _Queue(merge)
    thread = threading.Thread(target=queue.fill, args=(items,), name="cocolab read", daemon=True)
    thread.start()
    try:
        yield from queue
    finally:
        queue.close()
        thread.join(_PATIENCE_SECONDS)


@contextmanager
def behind(write: Callable[[Item], None]) -> Iterator[Callable[[Item], None]]:
    """A function that has `write` called on another thread. Its errors are raised on this one."""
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


class _Queue(Generic[Item]):
    def __init__(self, merge: Merge[Item] | None) -> None:
        self._merge = merge
        self._items = deque[Item]()
        self._changed = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None

    def fill(self, items: Generator[Item, None, None]) -> None:
        try:
            for item in items:
                if not self._put(item):
                    items.close()
        except BaseException as error:
            self._error = error
        finally:
            self.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Item]:
        while True:
            with self._changed:
                while not self._changed.wait_for(lambda: self._items or self._closed, 0.1):
                    checkpoint()
                if not self._items:
                    break
                item = self._items.popleft()
                self._changed.notify_all()
            yield item
        if self._error is not None:
            raise self._error

    def _put(self, item: Item) -> bool:
        """Says whether more is wanted."""
        with self._changed:
            if self._merge and self._items:
                item = self._merge(self._items.pop(), item)
            self._items.append(item)
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(self._items) < DEPTH or self._closed)
            return not self._closed
