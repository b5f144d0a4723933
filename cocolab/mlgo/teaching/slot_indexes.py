"""From LLVM's slot indexes to places among the instructions that its allocator started with.

Indexes go up by 16, and a new instruction takes one in between. Where none is free, LLVM numbers
a stretch again, and says only where that begins and ends.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

_STEP, _STEP_AFTER_RENUMBERING = 16, 8


class Places:
    def __init__(self, indexes: Sequence[int]) -> None:
        """`indexes` are those of the blocks and instructions. Deleted ones have left gaps."""
        ends = [*indexes, indexes[-1] + _STEP]
        self._indexes = list(range(0, ends[-1] + 1, _STEP))
        self._places = np.interp(self._indexes, ends, range(len(ends))).tolist()

    def __call__(self, index: int) -> float:
        at = bisect_left(self._indexes, index)
        if at == len(self._indexes):
            return self._places[-1]
        if self._indexes[at] != index:
            around = slice(at - 1, at + 1)
            self._places.insert(at, np.interp(index, self._indexes[around], self._places[around]))
            self._indexes.insert(at, index)
        return float(self._places[at])

    def renumber(self, start: int, end: int) -> None:
        """Follows LLVM's renumbering of the indexes in a stretch.

        Any that have not been seen yet are taken to be at the start, where indexes ran out.
        """
        first, last = bisect_right(self._indexes, start), bisect_right(self._indexes, end)
        spaced = range(end, start, -_STEP_AFTER_RENUMBERING)
        self._indexes[first:last] = reversed(spaced[: last - first])
