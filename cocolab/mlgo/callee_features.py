"""Two features that cocolab adds to LLVM's, about the callee's linkage.

LLVM counts two users both for a C++ inline function that is called once and for a static one that
is called twice. Inlining the first nearly always gains, and inlining the second can cost kilobytes.
"""

import struct
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np

from cocolab.mlgo.llvm import remarks
from cocolab.mlgo.llvm.channel import Question

FEATURES = (
    "percent_linkonce",  # of the module's functions that go once nothing calls them
    "callee_is_linkonce",  # 1 or -1; or 0 where LLVM would inline it, and so does not name it
)


class Linkages:
    def __init__(self, by_function: dict[str, str]) -> None:
        counts = Counter(by_function.values())
        linkonce, static = counts["linkonce_odr"], counts["internal"]
        self._by_function, self._percent = by_function, 100 * linkonce // max(1, linkonce + static)

    def added_to(self, question: Question, printed_before: bytes) -> Question:
        sign = 0
        if callee := remarks.last_refused(printed_before):
            sign = 1 if self._by_function.get(callee) == "linkonce_odr" else -1
        raw = question.raw + struct.pack("=qq", self._percent, sign)
        return Question(raw, _extended(question.layout), question.function)


@lru_cache(maxsize=8)
def _extended(layout: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([*layout.descr, *((name, np.int64) for name in FEATURES)])
