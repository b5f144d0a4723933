"""The generator of recurrent layers: one direction of a GRU, an LSTM or a plain RNN.

The input's share of every gate is a product for all times at once, and is done before. What is
left must go a time at a time: the product with the last state, and then the gates.

    for each time:
        for each gate: sums = the rows of this chunk's units * the last state
        for each vector of those units: the new state, from their sums
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.operators.sequences import CELLS
from cocolab.kernels.builder import Builder, Int, Pointer
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Step, UInt16s, ceil_div
from cocolab.kernels.operators.matrix_vector import RowSums, packed_rows
from cocolab.kernels.vector_math import sigmoid, tanh
from cocolab.kernels.vectors import Lanes
from cocolab.storage import Storage
from cocolab.storage.caching import once_for_each_weight

_GATE_ROWS = 32  # each gate starts at a multiple of this, which every group's height divides
_WORTH_SHARING = 40_000  # multiply-adds for each thread, or waiting for the others costs more
_RUNS_FOR_A_THREAD = 2


class RecurrenceArguments(NamedTuple):
    projected: Place  # [sample, time, gate, unit]
    first: Place  # [sample, part of the state, unit]
    result: Place  # [sample, time, part of the state, unit]
    weights: Floats  # these three: see `Rows`
    columns: UInt16s
    offset: Int64s
    bias: Floats
    samples: int
    length: int
    units: int
    gate_rows: int
    unit_splits: Int64s  # a chunk is one run of units for a few samples
    runs: int
    first_time: int
    direction: int
    start: int  # the turns that this step takes
    stop: int


@dataclass(frozen=True)
class Recurrence(Kernel):
    Arguments = RecurrenceArguments

    cell: str
    sums: RowSums
    lanes: int

    def emit(self, b: Builder, args: Any) -> None:
        samples, run = self.sums.samples, b.chunk % args.runs
        sample = (b.chunk // args.runs * samples).at_most(args.samples - samples)
        low, high = args.unit_splits[run], args.unit_splits[run + 1]
        with b.range(args.start, args.stop) as turn:
            states = [self._last_state(b, args, sample + n, turn) for n in range(samples)]
            self._multiply(b, args, states, low, high)
            vectors = (high - low + (self.lanes - 1)) // self.lanes
            with b.range(0, samples) as n, b.range(0, vectors) as vector:
                # A vector that would overhang moves back, and repeats a few units.
                unit = (low + vector * self.lanes).at_most(high - self.lanes)
                sums = b.scratch + n * args.gate_rows * CELLS[self.cell].gates
                self._update(b, args, sums, sample + n, turn, unit)

    def _last_state(self, b: Builder, args: Any, sample: Int, turn: Int) -> Pointer:
        size = args.units * CELLS[self.cell].parts
        first, later = args.first + sample * size, args.result + _row(args, sample, turn - 1) * size
        return replace(first, address=b.code.select(turn > 0, later.address, first.address))

    def _multiply(self, b: Builder, args: Any, states: list[Pointer], low: Int, high: Int) -> None:
        gates, height = CELLS[self.cell].gates, self.sums.height
        groups = low // height, (high + (height - 1)) // height
        with b.range(0, gates) as gate, b.range(*groups) as group:
            row = gate * args.gate_rows + group * height
            places = [b.scratch + (row + args.gate_rows * (n * gates)) for n in range(len(states))]
            self.sums.emit(b, args, row // height, states, places)

    def _update(
        self, b: Builder, args: Any, sums: Pointer, sample: Int, turn: Int, unit: Int
    ) -> None:
        def vectors(source: Pointer, count: int, stride: Int = args.units) -> list[Lanes]:
            return [Lanes(b, b.load(source + unit + stride * n, self.lanes)) for n in range(count)]

        (gates, parts), row = CELLS[self.cell], _row(args, sample, turn)
        given = vectors(args.projected + row * args.units * gates, gates)
        pairs = zip(vectors(sums, gates, args.gate_rows), vectors(args.bias, gates), strict=True)
        remembered = [total + bias for total, bias in pairs]
        last = vectors(self._last_state(b, args, sample, turn), parts)
        for n, part in enumerate(_new_state(self.cell, given, remembered, last)):
            b.store(args.result + ((row * parts + n) * args.units + unit), part.value)


def _row(args: Any, sample: Int, turn: Int) -> Int:
    return sample * args.length + args.first_time + args.direction * turn


def _new_state(
    cell: str, given: list[Lanes], remembered: list[Lanes], last: list[Lanes]
) -> list[Lanes]:
    """From each gate's share of the input and of the last state, in torch's order of gates."""
    both = [a + b for a, b in zip(given, remembered, strict=True)]
    if cell == "gru":
        reset, update = sigmoid(both[0]), sigmoid(both[1])
        candidate = tanh(reset.multiply_add(remembered[2], given[2]))
        return [update.multiply_add(last[0] - candidate, candidate)]
    if cell == "lstm":
        admit, keep, show = (sigmoid(both[n]) for n in (0, 1, 3))
        memory = keep.multiply_add(last[1], admit * tanh(both[2]))
        return [show * tanh(memory), memory]
    return [tanh(both[0]) if cell == "rnn_tanh" else (both[0] < 0.0).choose(0.0, both[0])]


def recurrence_steps(
    cell: str,
    storage: Storage,
    bias: np.ndarray,
    shape: tuple[int, int],
    places: tuple[Place, Place, Place],
    lanes: int,
    threads: int,
    *,
    backwards: bool,
) -> list[Step]:
    """`shape` is samples and length. `places` are as the arguments begin."""
    (samples, length), units = shape, storage.shape[1]
    spaced = _with_gates_apart(storage) if units % _GATE_ROWS else storage
    sums = RowSums.of(spaced, lanes)
    rows, sums = packed_rows(spaced, sums), sums.for_samples(samples)
    tiles = ceil_div(samples, sums.samples)
    sharers = min(threads, sums.samples * rows.weights.size // _WORTH_SHARING)
    runs = min(_RUNS_FOR_A_THREAD * sharers, units // _GATE_ROWS) if sharers > tiles else 1
    starts = np.linspace(0, units // _GATE_ROWS, max(runs, 1) + 1, dtype=np.int64)[:-1]
    while lanes > units:
        lanes //= 2
    arguments = RecurrenceArguments(
        *places,
        *rows,
        bias=bias,
        samples=samples,
        length=length,
        units=units,
        gate_rows=spaced.shape[0] // CELLS[cell].gates,
        unit_splits=np.append(starts * _GATE_ROWS, units),
        runs=len(starts),
        first_time=length - 1 if backwards else 0,
        direction=-1 if backwards else 1,
        start=0,
        stop=length,
    )
    # Threads that share a state must meet after each time, and the end of a step is where they do.
    spans = [(0, length)] if len(starts) == 1 else [(turn, turn + 1) for turn in range(length)]
    kernel, scratch = Recurrence(cell, sums, lanes), sums.samples * spaced.shape[0]
    return [
        Step(kernel, arguments._replace(start=start, stop=stop), tiles * len(starts), scratch)
        for start, stop in spans
    ]


@once_for_each_weight
def _with_gates_apart(storage: Storage) -> Storage:
    units = storage.shape[1]
    gates = storage.to_dense().reshape(-1, units, units)
    spaced = np.pad(gates, ((0, 0), (0, -units % _GATE_ROWS), (0, 0)))
    return type(storage).from_dense(spaced.reshape(-1, units))
