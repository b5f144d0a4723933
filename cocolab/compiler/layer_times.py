"""Times each layer of a build, within whole runs of the network.

So a layer finds the caches as the layers before it leave them, which one timed alone does not.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from cocolab.compiler.backend import Build
from cocolab.compiler.opencl.launch import Launch
from cocolab.compiler.opencl.runner import Runner
from cocolab.errors import InputError
from cocolab.graph import Node
from cocolab.measure.timing import Clock, Retakes
from cocolab.runtime.executor import Executor
from cocolab.runtime.plan import Action, Plan

REPEATS = 9
_NO_STEPS = range(0)  # takes as long as a stop between two layers


def layer_ms(build: Build, inputs: Mapping[str, Tensor], threads: int) -> np.ndarray:
    """The median milliseconds of each row of the build, with the copies that it needs."""
    graph, ends = build.graph, list(itertools.accumulate(row.steps for row in build.rows))
    given = {name: x.to(graph.types[name].dtype) for name, x in inputs.items()}
    if isinstance(build.runs, Plan):
        if not build.plan.target.runs_here:
            raise InputError(
                f"This machine cannot time code for target={build.plan.target.name!r}. "
                "Compile or load the network with target='host'."
            )
        actions = [part for action in build.plan.actions for part in _cut(action, ends)]
        plan = replace(build.plan, actions=(*actions, _NO_STEPS))
        *seconds, stop = _seconds(
            Executor(plan, threads, graph.output_names), graph.constants | given
        )
        seconds = [
            max(0, taken - stop) if isinstance(action, range) else taken
            for action, taken in zip(actions, seconds, strict=True)
        ]
    else:
        actions = build.runs.actions
        seconds = _seconds(Runner(build.runs, graph.output_names), graph.constants | given)
    ms = np.zeros(len(ends))
    if ends:
        np.add.at(ms, _rows_of(actions, graph.nodes, ends), 1e3 * np.array(seconds))
    for number, (row, after) in enumerate(itertools.pairwise(build.rows)):
        if graph.nodes[number].name in build.paired:  # the two share its time, by their weights
            share = ms[number + 1] * row.bytes / (row.bytes + after.bytes)
            ms[number : number + 2] += share, -share
    return ms


def _cut(action: Action, ends: list[int]) -> Iterator[Any]:
    """Divide a run of steps where a layer ends."""
    if not isinstance(action, range):
        yield action
        return
    cuts = sorted({action.start, action.stop, *(end for end in ends if end in action)})
    yield from itertools.starmap(range, itertools.pairwise(cuts))


def _seconds(runner: Executor | Runner, values: dict[str, Any]) -> list[float]:
    """The median time of each action of the runner's plan."""

    def run(clock: Clock) -> np.ndarray:
        moments = [clock()]
        runner.run(dict(values), moments, clock)
        return np.diff(moments)

    def turn(clock: Clock) -> np.ndarray:
        run(clock)  # wakes the threads and refills the caches
        return run(clock)

    retakes = Retakes(wall_only=isinstance(runner, Runner))
    return list(np.median([retakes.take(turn) for _ in range(REPEATS)], axis=0))


def _rows_of(actions: Sequence[Any], nodes: Sequence[Node], ends: list[int]) -> np.ndarray:
    """The row that each action works for.

    A copy is for the next layer to run. What follows the last is for the layer whose result it is.
    """
    numbers = {node.name: number for number, node in enumerate(nodes)}
    steps = [len(a) if isinstance(a, range) else int(isinstance(a, Launch)) for a in actions]
    rows, left, row, is_past_the_layers = [], sum(steps), len(nodes) - 1, True
    for action, count in zip(reversed(actions), reversed(steps), strict=True):
        left -= count
        if isinstance(action, Node):
            row, is_past_the_layers = numbers[action.name], False
        elif count and left < ends[-1]:
            row, is_past_the_layers = int(np.searchsorted(ends, left, side="right")), False
        elif not count and is_past_the_layers:
            row = numbers.get(action.name, row)
        rows.append(row)
    return np.array(rows[::-1], int)
