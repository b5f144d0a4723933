"""The generator of matrix products in which both factors are computed, so neither can be packed.

for each product of the batch, and each panel of a few vectors of columns:
    copy that panel of the right factor to scratch memory, where its rows are neighbours
    for each few rows:  sum over the terms of the left factor's number * the panel's row
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Vectors
from cocolab.kernels.kernel import Int64s, Kernel, Place, Step, ceil_div, share_out
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed

_ROWS = 6  # of the register tile
_MOST_ROWS_FOR_A_PANEL = 384  # so that threads can share one tall product


class ProductArguments(NamedTuple):
    left: Place
    right: Place
    result: Place
    tasks: Int64s  # for each: where it starts in the left, the right and the result; its rows
    row_stride: int  # in the left factor
    term_stride: int
    terms: int
    cols: int
    task_count: int
    chunk_tasks: int


@dataclass(frozen=True)
class Product(Kernel):
    Arguments = ProductArguments

    width: int  # of a panel
    is_long: bool  # see `summed`

    def emit(self, b: Builder, args: Any) -> None:
        first, width = b.chunk * args.chunk_tasks, self.width
        with b.range(first, (first + args.chunk_tasks).at_most(args.task_count)) as task:
            tensors = args.left, args.right, args.result
            left, right, result = (x + args.tasks[4 * task + n] for n, x in enumerate(tensors))
            count = args.tasks[4 * task + 3]
            with b.range(0, args.terms) as term:
                b.store(b.scratch + term * width, b.load(right + term * args.cols, width))
            with b.range(0, (count + (_ROWS - 1)) // _ROWS) as turn:
                rows = [(turn * _ROWS + n).at_most(count - 1) for n in range(_ROWS)]
                starts = [left + row * args.row_stride for row in rows]

                def add_term(term: Int, sums: Vectors) -> Vectors:
                    panel = b.load(b.scratch + term * width, width)
                    numbers = (b.splat(start[term * args.term_stride], width) for start in starts)
                    return list(map(b.multiply_add, numbers, [panel] * _ROWS, sums))

                zeros = [b.splat(0.0, width)] * _ROWS
                sums = summed(b, 0, args.terms, zeros, add_term, is_long=self.is_long)
                for row, total in zip(rows, sums, strict=True):
                    b.store(result + row * args.cols, total)


def matmul_step(
    places: tuple[Place, Place, Place],
    starts: list[tuple[int, int]],
    sides: tuple[int, int, int],
    lanes: int,
    threads: int,
    *,
    left_is_flipped: bool,
) -> Step:
    """`sides` are rows, terms and columns. `starts` say where each product's two factors lie."""
    rows, terms, cols = sides
    width = lanes * (4 if lanes == 16 else 2)  # as many sums as the registers hold
    while width > cols:
        width //= 2
    panels = [min(n * width, cols - width) for n in range(ceil_div(cols, width))]
    row_stride, term_stride = (1, rows) if left_is_flipped else (terms, 1)
    tops, height = range(0, rows, _MOST_ROWS_FOR_A_PANEL), min(rows, _MOST_ROWS_FOR_A_PANEL)
    tasks = [
        (
            left + top * row_stride,
            right + col,
            (n * rows + top) * cols + col,
            min(rows - top, height),
        )
        for (n, (left, right)), top, col in product(enumerate(starts), tops, panels)
    ]
    chunks, chunk_tasks = share_out(len(tasks), height * terms * ceil_div(width, lanes), threads)
    arguments = ProductArguments(
        *places,
        tasks=np.array(tasks, np.int64),
        row_stride=row_stride,
        term_stride=term_stride,
        terms=terms,
        cols=cols,
        task_count=len(tasks),
        chunk_tasks=chunk_tasks,
    )
    return Step(Product(width, terms > LONGEST_PLAIN_SUM), arguments, chunks, terms * width)
