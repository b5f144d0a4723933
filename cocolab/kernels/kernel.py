"""What a kernel is, and how it is told where its data lies.

Every kernel has the C signature

    void kernel(int64 *arguments, int64 chunk, char *arena, char *constants, char *scratch)

and does one chunk of one step. It names its arguments in a `NamedTuple` whose fields are each an
`int`, a `Place` in the arena, a list of those, or an array that is kept among the plan's constants.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, get_args

import numpy as np

if TYPE_CHECKING:
    from cocolab.kernels.builder import Builder

Floats = Annotated[np.ndarray, np.float32]
Int64s = Annotated[np.ndarray, np.int64]
Int32s = Annotated[np.ndarray, np.int32]
UInt16s = Annotated[np.ndarray, np.uint16]

LINE_FLOATS = 16  # in a cache line
USUAL_CHUNKS = 16  # for each thread
BUSY_SUMS = 8  # independent sums that it takes to keep the multiply-add units busy
MOST_SUMS = 24  # with more, LLVM's scheduler runs out of registers and spills


def element_type(annotation: Any) -> Any:
    """The numpy type of an array argument's elements."""
    return get_args(annotation)[1]


@dataclass(eq=False)
class Buffer:
    """Room for float32 activations. The memory planner decides where."""

    floats: int
    within: "Place | None" = None  # if it is a part of another buffer, as a slice may be

    @property
    def root(self) -> "Place":
        """Where it lies in a buffer that is part of no other."""
        place = Place(self)
        while outer := place.buffer.within:
            place = Place(outer.buffer, outer.start + place.start)
        return place


class Place(NamedTuple):
    buffer: Buffer
    start: int = 0  # in floats


Places = Annotated[list[Place], np.int64]  # the kernel sees an array for `Builder.in_arena`


@dataclass(frozen=True)
class Kernel:
    """A frozen record of all that a piece of code depends on, which is never a weight."""

    Arguments: ClassVar[type]

    def emit(self, b: "Builder", args: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Step:
    """A kernel with its arguments. Its chunks may run in any order, on any threads."""

    kernel: Kernel
    arguments: Any
    chunks: int
    scratch_floats: int = 0
    # Whether its result may lie where its residual does, because it stores each output once.
    in_place: bool = False
    over_source: bool = False  # likewise, where its source does


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def share_out(
    items: int, work_each: int, threads: int, each: int = USUAL_CHUNKS
) -> tuple[int, int]:
    """How many chunks to cut `items` into, and how many items each then has.

    Several for each thread, so that a slow thread holds nobody up, but none so small that
    claiming it costs as much as doing it. `work_each` is in cycles, roughly.
    """
    wanted = 1 if threads == 1 else min(each * threads, items * work_each // 10_000)
    size = ceil_div(items, max(1, wanted))
    return ceil_div(items, size), size


def rows_to_cut(rows: int, threads: int) -> tuple[int, int]:
    """How many of a table's rows the threads cannot share evenly, and into how many parts each."""
    left = rows % threads * (rows < 8 * threads)
    return left, threads // math.gcd(threads, left)


def share_table(rows: int, cols: int, threads: int) -> list[tuple[int, int, int]]:
    """Chunks of a table whose rows are dear to start: each one's row, first and last column."""
    left, parts = rows_to_cut(rows, threads)
    edges = sorted({cols * part // parts for part in range(parts + 1)})
    whole = [(row, 0, cols) for row in range(rows - left)]
    cut = [(row, *run) for run in pairwise(edges) for row in range(rows - left, rows)]

    def share(chunks: list[tuple[int, int, int]], seat: int) -> list[tuple[int, int, int]]:
        return chunks[len(chunks) * seat // threads : len(chunks) * (seat + 1) // threads]

    return [chunk for seat in range(threads) for chunk in share(whole, seat) + share(cut, seat)]
