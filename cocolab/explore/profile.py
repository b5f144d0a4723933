"""Where a compiled network's time goes, and the roofs that limit it on this machine."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cocolab.compiler import Compiled
from cocolab.graph import Node, TensorType
from cocolab.kernels.convolution.pairs import Pair
from cocolab.kernels.kernel import Buffer, Kernel, Place, Step
from cocolab.kernels.operators.roofline import SUMS, Roof, RoofArguments
from cocolab.kernels.targets import Target
from cocolab.measure.timing import Clock, Retakes, by_turns
from cocolab.runtime.executor import Executor, Workspace
from cocolab.runtime.plan import Action, assemble

REPEATS = 9
_STREAMED_BYTES = 2**28  # more than any cache holds


class LayerTime(NamedTuple):
    name: str
    kernel: str
    ms: float
    flops: int
    moved_bytes: int  # its weights, inputs and result, once each


class Roofs(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


def profile(
    network: Compiled, example: Tensor | tuple[Tensor, ...], threads: int
) -> list[LayerTime]:
    """Each layer's median time, in the course of whole runs that stop after every layer."""
    build = network.build
    graph, ends = build.graph, list(itertools.accumulate(row.steps for row in build.rows))
    actions = tuple(part for action in build.plan.actions for part in _cut(action, ends))
    executor = Executor(replace(build.plan, actions=actions), threads, graph.output_names)
    tensors = example if isinstance(example, tuple) else (example,)
    given = zip(graph.inputs, tensors, strict=False)
    inputs = {source.name: x.to(graph.types[source.name].dtype) for source, x in given}

    def run(clock: Clock) -> np.ndarray:
        moments = [clock()]
        executor.run(graph.constants | inputs, moments, clock)
        return np.diff(moments)

    def turn(clock: Clock) -> np.ndarray:
        run(clock)  # wakes the threads and refills the caches
        return run(clock)

    retakes = Retakes()
    runs = [retakes.take(turn) for _ in range(REPEATS)]
    numbers = {node.name: number for number, node in enumerate(graph.nodes)}
    seconds = np.zeros(len(ends) + 1)  # the last is for converting the results
    for action, taken in zip(actions, np.median(runs, axis=0), strict=True):
        if isinstance(action, range):
            seconds[np.searchsorted(ends, action.start, side="right")] += taken
        elif isinstance(action, Node):
            seconds[numbers[action.name]] += taken
    for number, (row, after) in enumerate(itertools.pairwise(build.rows)):
        if graph.nodes[number].name in build.paired:  # the two share its time, by their weights
            seconds[number] = seconds[number + 1] * row.bytes / (row.bytes + after.bytes)
            seconds[number + 1] -= seconds[number]

    def moved(node: Node) -> int:
        reads = node.inputs if node.op in ("add", "loop") else node.inputs[:1]
        data = (node.name, *reads, *node.inputs[-1:] * ("residual" in node.attrs))
        return sum(t.nbytes for name in data if isinstance(t := graph.types[name], TensorType))

    return [
        LayerTime(row.name, row.kernel, 1e3 * taken, row.flops, row.bytes + moved(node))
        for row, node, taken in zip(build.rows, graph.nodes, seconds, strict=False)
    ]


def kernels_of(network: Compiled, layer: str) -> list[Kernel]:
    """The kernels that the layer's steps call. A module of several weights goes by those."""
    build, first = network.build, 0
    for row, node in zip(build.rows, build.graph.nodes, strict=False):
        if row.name == layer and node.name in build.paired:
            later = (build.plan.kernels[n] for n in build.plan.steps[first:, 0])
            return [next(kernel for kernel in later if isinstance(kernel, Pair))]
        reads = [name.partition("~")[0] for name in node.inputs]  # a reshaped copy has a number
        if row.steps and (layer in reads or (row.name == layer and row.flops)):
            return [build.plan.kernels[n] for n in build.plan.steps[first : first + row.steps, 0]]
        first += row.steps
    return []


def _cut(action: Action, ends: list[int]) -> Iterator[Any]:
    if not isinstance(action, range):
        yield action
        return
    cuts = sorted({action.start, action.stop, *(end for end in ends if end in action)})
    yield from itertools.starmap(range, itertools.pairwise(cuts))


@cache
def roofs(target: Target, threads: int) -> Roofs:
    """The best rates of multiply-adds, and of reading main memory, that these threads reach."""
    chunks, floats_a_turn = 16 * threads, SUMS * target.lanes
    turns = _STREAMED_BYTES // (4 * floats_a_turn * chunks)
    floats = chunks * turns * floats_a_turn
    arguments = RoofArguments(Place(Buffer(floats)), turns)
    steps = [Step(Roof(streams), arguments, chunks, target.lanes) for streams in (False, True)]
    executor = Executor(assemble(steps, target), threads, ())
    workspace = Workspace(executor.plan, threads)
    workspace.memory.fill(0)  # untouched pages would all be the system's one page of zeros

    def seconds(step: int, clock: Clock) -> float:
        start = clock()
        executor.walk(range(step, step + 1), workspace)
        return clock() - start

    retakes = Retakes()
    times = by_turns(
        {"computing": 0, "streaming": 1},
        lambda step: retakes.take(partial(seconds, step)),
        range(REPEATS),
    )
    computing, streaming = map(min, times.values())
    return Roofs(2 * floats / computing, 4 * floats / streaming)
