"""One layer taken out of its network, so that a schedule can be checked and timed."""

from dataclasses import replace
from functools import partial

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.convolution.methods import convolution_steps
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Layout, Stored, layouts_for_window
from cocolab.kernels.operators.move import conversion_step
from cocolab.kernels.operators.pooling import tiled_pool_step
from cocolab.kernels.operators.rounding import round_step
from cocolab.measure.agreement import TOLERANCE
from cocolab.runtime.executor import Executor, Workspace
from cocolab.runtime.plan import Transfer, assemble
from cocolab.tuning.stopwatch import Stopwatch
from cocolab.tuning.task import Task

_HALVING = (Window(taps=2, stride=2),) * 2
# Of a prime length, so that no two rows or channels of a tensor get the same values.
_NOISE = np.random.default_rng(0).standard_normal(65_521, np.float32)


def fill_with_noise(memory: np.ndarray) -> None:
    flat = memory.reshape(-1)
    for start in range(0, flat.size, _NOISE.size):
        flat[start : start + _NOISE.size] = _NOISE[: flat.size - start]


class LayerTimer:
    def __init__(self, task: Task, schedule: Schedule) -> None:
        source = Stored.new(task.reads)
        residual = Stored.new(task.writes) if task.layer.residual else None
        codes = Stored.new(task.reads, task.layer.coding) if task.layer.dot else None
        rounding = [round_step(source, codes, task.target.lanes, task.threads)] if codes else []
        steps, self._result = _steps(task, schedule, codes or source, residual)
        self._inputs = [_whole(tensor, inward=True) for tensor in (source, residual) if tensor]
        self._output = _whole(self._result, inward=False)
        plan = assemble([*self._inputs, *rounding, *steps, self._output], task.target)
        self._workspace = Workspace(plan, task.threads)
        walk = partial(Executor(plan, task.threads, ()).walk, workspace=self._workspace)
        self._round = partial(walk, range(len(rounding)))
        self._run = partial(walk, range(len(rounding), len(plan.steps)))

    def answer(self) -> np.ndarray:
        """The layer's result, in torch's layout. An output that is never written shows as NaN."""
        self._workspace.memory.view(np.float32).fill(np.nan)
        self._write_inputs()
        self._run()
        places = sum(np.ix_(*self._result.layout.axis_offsets()))
        return self._workspace.views[self._output].take(places)

    def gives(self, wanted: np.ndarray) -> bool:
        return bool(np.abs(self.answer() - wanted).max() <= TOLERANCE * np.abs(wanted).max())

    def seconds(self, stopwatch: Stopwatch) -> float:
        self._write_inputs()  # which leaves them in the cache, as the layer before would
        return stopwatch.time(self._run)

    def _write_inputs(self) -> None:
        for transfer in reversed(self._inputs):
            fill_with_noise(self._workspace.views[transfer])
        self._round()


def _whole(tensor: Stored, *, inward: bool) -> Transfer:
    return Transfer("", tensor.buffer, (tensor.buffer.floats,), inward)


def _steps(
    task: Task, schedule: Schedule, source: Stored, residual: Stored | None
) -> tuple[list[Step], Stored]:
    """The layer's steps and its result. A pool that is not taken in registers adds a step."""
    layer, writes, threads = replace(task.layer, schedule=schedule), task.writes, task.threads
    samples, filters, height, width = writes.shape
    halved = samples, filters, height // 2, width // 2
    pooled = Layout(halved, writes.grid, (writes.tile[0] // 2, writes.tile[1] // 2))
    result = Stored.new(pooled if schedule.pool else writes)
    bias = np.resize(_NOISE, filters) / 8
    steps = convolution_steps(layer, task.storage, bias, source, result, residual, threads)
    if schedule.pool or not layer.pool:
        return steps, result
    before, after = map(Stored.new, layouts_for_window(writes, halved, _HALVING, task.target.lanes))
    if before.layout != writes:
        steps.append(conversion_step(result, before, task.target.lanes, threads))
        result = before
    return [*steps, tiled_pool_step(_HALVING, None, result, after, threads)], after
