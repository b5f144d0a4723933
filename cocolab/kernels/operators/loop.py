"""The generator of fused element-wise arithmetic: one pass over memory for a whole formula.

The result is written a *run* at a time, which is a stretch of neighbouring floats. Along a run an
operand either moves with the result or stays as it is. From run to run each operand moves by its
own strides, and a stride of zero is a broadcast.

A result of codes has several channels in a word, so their runs are walked side by side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer, Vector
from cocolab.kernels.codes import ROUNDING_COLUMNS, Coding, rounded, word_of
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.epilogue import NO_TABLE
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Places, Step, ceil_div, share_out
from cocolab.kernels.vector_math import Instruction, evaluated
from cocolab.kernels.vectors import Lanes, joined, split

# What a run reads: new floats all along, or one number, or one vector with a float for each lane.
Reading = Literal["stream", "number", "vector"]

# Each instruction waits for the one before, so several vectors go through the formula at once.
_SIDE_BY_SIDE = 4
_PIECE_VECTORS = 128  # a longer run is cut into pieces, for threads to share


class Operand(NamedTuple):
    data: Place | np.ndarray
    reading: Reading
    strides: tuple[int, ...]  # in floats, for each axis that leads from run to run


class LoopArguments(NamedTuple):
    places: Places  # of the result, and then of each operand that is in the arena
    constants: Floats  # the other operands, end to end
    constant_starts: Int64s
    sides: Int64s
    strides: Int64s  # [axis, the result and then each operand]
    run_floats: int
    run_pieces: int
    pieces: int
    chunk_pieces: int
    channels: int  # these two are only for codes
    rounding: Floats


@dataclass(frozen=True)
class Loop(Kernel):
    Arguments = LoopArguments

    lanes: int
    axes: int
    readings: tuple[Reading, ...]
    is_constant: tuple[bool, ...]
    formula: tuple[Instruction, ...]
    dot: Dot | None = None  # if it writes codes. The last axis then counts their planes

    def emit(self, b: Builder, args: Any) -> None:
        first, lanes = b.chunk * args.chunk_pieces, self.lanes
        vectors = (args.run_floats + (lanes - 1)) // lanes
        with b.range(first, (first + args.chunk_pieces).at_most(args.pieces)) as piece:
            run = piece // args.run_pieces
            result, *sources = self._starts(b, args, run)
            slots = [self._slots(args, run, n, source) for n, source in enumerate(sources, 1)]
            steady = [self._read(b, *pair, 0) for pair in zip(slots, self.readings, strict=True)]
            start = piece % args.run_pieces * _PIECE_VECTORS
            with b.range(start, (start + _PIECE_VECTORS).at_most(vectors)) as vector:
                # A vector that would overhang the run moves back, and repeats a few results.
                at = (vector * lanes).at_most(args.run_floats - lanes)
                values = [
                    self._read(b, own, reading, at) if reading == "stream" else same
                    for own, reading, same in zip(slots, self.readings, steady, strict=True)
                ]
                value = evaluated(self.formula, values).value
                b.store(result + at, self._stored(b, args, run, value))

    def _read(self, b: Builder, slots: list[Pointer], reading: Reading, at: Int | int) -> Lanes:
        def read(source: Pointer) -> Vector:
            is_number = reading == "number"
            return b.splat(source[0], self.lanes) if is_number else b.load(source + at, self.lanes)

        return Lanes(b, joined(b, list(map(read, slots))))

    def _slots(self, args: Any, run: Int, operand: int, start: Pointer) -> list[Pointer]:
        """Where an operand has each channel of this run. Spare slots repeat the last channel."""
        if self.dot is None:
            return [start]
        width, plane = self.dot.width, run % args.sides[self.axes - 1]
        stride = args.strides[(self.axes - 1) * (1 + len(self.readings)) + operand]
        channels = ((plane * width + n).at_most(args.channels - 1) for n in range(width))
        return [start + (channel - plane) * stride for channel in channels]

    def _stored(self, b: Builder, args: Any, run: Int, values: Vector) -> Vector:
        if self.dot is None:
            return values
        width, plane = self.dot.width, run % args.sides[self.axes - 1]
        rows = (args.rounding + (plane * width + n) * ROUNDING_COLUMNS for n in range(width))
        pairs = zip(split(b, values, width), rows, strict=True)
        return word_of(self.dot, [rounded(b, [part], row)[0] for part, row in pairs])

    def _starts(self, b: Builder, args: Any, run: Int) -> list[Pointer]:
        """Where this run starts in the result and in each operand."""
        starts, places, constants = [], 0, 0
        for is_constant in (False, *self.is_constant):
            if is_constant:
                starts.append(args.constants + args.constant_starts[constants])
            else:
                starts.append(b.in_arena(args.places[places]))
            places, constants = places + (not is_constant), constants + is_constant
        for axis in reversed(range(self.axes)):
            run, index = run // args.sides[axis], run % args.sides[axis] if axis else run
            strides = args.strides + axis * len(starts)
            starts = [start + index * strides[n] for n, start in enumerate(starts)]
        return starts


def loop_step(
    formula: Sequence[Instruction],
    operands: Sequence[Operand],
    result: Operand,
    shape: tuple[int, ...],
    lanes: int,
    threads: int,
    coding: Coding | None = None,
) -> Step:
    """`shape` is the sides of the axes that lead from run to run, and then the length of a run.

    For a result of codes, the last of those axes is the channels, and a run is whole vectors.
    """
    *sides, run_floats = shape
    channels, dot = (sides[-1], coding.dot) if coding else (0, None)
    readings = tuple(x.reading for x in operands)
    if coding:
        sides[-1] = coding.planes
    elif lanes > 1 and "vector" not in readings:
        lanes *= _SIDE_BY_SIDE
    while lanes > run_floats:
        lanes //= 2
    run_pieces = ceil_div(run_floats, lanes * _PIECE_VECTORS)
    pieces, piece_work = math.prod(sides) * run_pieces, run_floats // run_pieces * len(formula) // 4
    chunks, chunk_pieces = share_out(pieces, piece_work * (dot.width if dot else 1), threads)
    everything = (result, *operands)
    constants = [x.data.ravel() for x in operands if isinstance(x.data, np.ndarray)]
    arguments = LoopArguments(
        places=[x.data for x in everything if isinstance(x.data, Place)],
        constants=np.concatenate([np.zeros(0, np.float32), *constants]),
        constant_starts=np.cumsum([0, *map(len, constants)], dtype=np.int64),
        sides=np.array(sides, np.int64),
        strides=np.array([x.strides for x in everything], np.int64).T,
        run_floats=run_floats,
        run_pieces=run_pieces,
        pieces=pieces,
        chunk_pieces=chunk_pieces,
        channels=channels,
        rounding=coding.rounding() if coding else NO_TABLE,
    )
    is_constant = tuple(isinstance(x.data, np.ndarray) for x in operands)
    kernel = Loop(lanes, len(sides), readings, is_constant, tuple(formula), dot)
    return Step(kernel, arguments, chunks)
