"""The helper threads, which all compiled networks in a process share."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from cocolab.runtime.system import after_fork

# Called as work(seat, bell, until) by each member; see `walker.walk`. The caller has seat 0.
Work = Callable[[int, int, int], None]


class Team:
    def __init__(self) -> None:
        self._bell = np.zeros(2, np.int64)  # the second is for callers who work alone
        self._bell_address = self._bell.ctypes.data
        self.reset()

    def reset(self) -> None:
        """Start with no helpers, as a forked child does."""
        self._requests: SimpleQueue[tuple[Work, int, int]] = SimpleQueue()
        self._busy = threading.Lock()
        self._helpers = 0

    def run(self, work: Work, threads: int) -> None:
        """Share a walk among the threads. A call that finds the team busy does it all itself."""
        if threads == 1 or not self._busy.acquire(blocking=False):
            work(0, self._bell_address + self._bell.itemsize, 0)
            return
        try:
            while self._helpers < threads - 1:
                threading.Thread(target=self._help, name="cocolab helper", daemon=True).start()
                self._helpers += 1
            following_call = int(self._bell[0]) + 2
            for seat in range(1, threads):
                self._requests.put((work, seat, following_call))
            work(0, self._bell_address, 0)
        finally:
            self._busy.release()

    def _help(self) -> None:
        while True:
            work, seat, until = self._requests.get()
            work(seat, self._bell_address, until)
            del work  # or a sleeping helper would keep its last network alive


team = Team()
after_fork(team.reset)
