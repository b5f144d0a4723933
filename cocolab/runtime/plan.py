"""A `Plan`: a block of constants, an arena size, and a table of steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from cocolab.graph import Node
from cocolab.graph.node import Shape
from cocolab.kernels.jit.machine_code import Allocator
from cocolab.kernels.kernel import Buffer, Kernel, Place, Places, Step, element_type
from cocolab.kernels.targets import Target
from cocolab.runtime.memory import aligned, aligned_zeros, place_buffers

_WORTH_BORROWING = 2**16  # bytes


@dataclass(frozen=True)
class Transfer:
    """Copies a tensor into its plain buffer, or out of it. Integers and truths are floats there."""

    name: str
    buffer: Buffer
    shape: Shape
    inward: bool
    dtype: torch.dtype = torch.float32  # outside the arena
    by_address: bool = False  # only its address goes in, and the kernels change it where it lies


# A `Node` is run by torch, and a `range` is a run of steps that the walker takes in one call.
Action = Transfer | Node | range


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a call does, as data. Only its kernels' machine code is missing."""

    target: Target
    actions: tuple[Action, ...]
    kernels: tuple[Kernel, ...]
    steps: np.ndarray  # for each: its kernel's number, where its arguments start, and its chunks
    constants: np.ndarray  # bytes: the weights, the tables and the arguments
    offsets: dict[Buffer, int]
    arena_bytes: int
    scratch_bytes: int  # for each thread
    borrowed: tuple[np.ndarray, ...] = ()  # constants that lie outside the block
    allocator: Allocator | None = None  # of the kernels' registers, in place of LLVM's own


def assemble(
    program: Sequence[Step | Transfer | Node],
    target: Target,
    *,
    borrow: bool = False,
    allocator: Allocator | None = None,
) -> Plan:
    """Lay a program out as a plan.

    With `borrow`, large arrays stay where they are, so that several plans can share them.
    """
    steps = [item for item in program if isinstance(item, Step)]
    uses = [list(_buffers(item)) for item in program]
    roots = {buffer: buffer.root for each in uses for buffer in each}
    uses = [[roots[buffer].buffer for buffer in each] for each in uses]
    placed, arena_bytes = place_buffers(uses, _overwritable(steps))
    offsets = {buffer: placed[root.buffer] + 4 * root.start for buffer, root in roots.items()}
    kernels = tuple(dict.fromkeys(step.kernel for step in steps))
    constants, loans = _Constants(), list[tuple[int, np.ndarray]]()

    def word(kind: Any, value: Any) -> int:
        if kind is Place:
            return offsets[value.buffer] + 4 * value.start
        if kind is Places:
            return constants.add(np.array([word(Place, place) for place in value], np.int64))
        if kind is int:
            return int(value)
        assert value.dtype == element_type(kind), f"an array of {value.dtype} given as {kind}"
        return 0 if is_borrowed(value) else constants.add(value)

    def is_borrowed(value: Any) -> bool:
        is_large = isinstance(value, np.ndarray) and value.nbytes >= _WORTH_BORROWING
        return borrow and is_large and value.flags.c_contiguous

    table = []
    for step in steps:
        kinds = step.kernel.Arguments.__annotations__.values()
        words = [word(*pair) for pair in zip(kinds, step.arguments, strict=True)]
        start = constants.add(np.array(words, np.int64))
        table.append((kernels.index(step.kernel), start, step.chunks))
        loans += [(start + 8 * n, x) for n, x in enumerate(step.arguments) if is_borrowed(x)]
    block = constants.joined()
    for start, array in loans:  # an array's argument is its distance from the block
        block[start : start + 8].view(np.int64)[0] = array.ctypes.data - block.ctypes.data
    return Plan(
        target,
        tuple(_actions(program)),
        kernels,
        np.array(table, np.int64).reshape(-1, 3),
        block,
        offsets,
        arena_bytes,
        aligned(4 * max((step.scratch_floats for step in steps), default=0)),
        tuple(array for _, array in loans),
        allocator,
    )


def _buffers(item: Step | Transfer | Node) -> Iterator[Buffer]:
    if isinstance(item, Transfer):
        yield item.buffer
    elif isinstance(item, Step):
        for value in item.arguments:
            several = value if isinstance(value, list) else [value]
            yield from (place.buffer for place in several if isinstance(place, Place))


def _overwritable(steps: Sequence[Step]) -> dict[Buffer, Buffer]:
    """Find the results that may be written over their residuals, or their sources.

    Adding to a residual where it lies halves the memory that the layer waits for.
    """
    sums = (step.arguments for step in steps if step.in_place)
    maps = (step.arguments for step in steps if step.over_source)
    return {arguments.result.buffer: arguments.source.buffer for arguments in maps} | {
        arguments.result.buffer: arguments.residual.buffer
        for arguments in sums
        if arguments.residual.buffer != arguments.source.buffer.root.buffer
    }


def _actions(program: Sequence[Step | Transfer | Node]) -> Iterator[Action]:
    done = 0
    for are_steps, items in groupby(program, key=lambda item: isinstance(item, Step)):
        if are_steps:
            run = range(done, done + len(list(items)))
            done = run.stop
            yield run
        else:
            yield from (item for item in items if not isinstance(item, Step))


class _Constants:
    """Arrays laid end to end. One that several steps use is kept once."""

    def __init__(self) -> None:
        self.placed: dict[int, tuple[int, np.ndarray]] = {}
        self.size = 0

    def add(self, array: np.ndarray) -> int:
        if id(array) not in self.placed:
            self.placed[id(array)] = self.size, array
            self.size += aligned(array.nbytes)
        return self.placed[id(array)][0]

    def joined(self) -> np.ndarray:
        block = aligned_zeros(self.size)
        for start, array in self.placed.values():
            block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return block
