"""One pattern convolution, compiled under any schedule that a lesson wants to try."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor, nn

from cocolab.compiler.cpu.formats import store_weights
from cocolab.compiler.cpu.lowering import Lowering
from cocolab.compiler.flags import Flags
from cocolab.compiler.stages import optimise
from cocolab.errors import InputError
from cocolab.graph import capture
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.kernel import Step
from cocolab.kernels.targets import target_named
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import Timing
from cocolab.runtime.executor import Executor, Workspace
from cocolab.runtime.plan import assemble
from cocolab.tuning.space import Space
from cocolab.tuning.stopwatch import Stopwatch

Run = Callable[[], object]


class OneLayer:
    """For one thread of this machine. `default` is the compiler's own schedule."""

    def __init__(self, convolution: nn.Conv2d, x: Tensor) -> None:
        flags = Flags(threads=1, storage="fkw")
        self._x, self._wanted = x, convolution(x).detach()
        self._graph = optimise(capture(convolution, x), flags)
        self._lowered = partial(Lowering, self._graph, store_weights(self._graph, flags), flags)
        (task,) = self._lowered(lambda task: task.default).tasks.values()
        self._space = Space(task)
        self.layer, self.target, self.default = task.layer, task.target, task.default

    def schedule(self, start: Schedule | None = None, **genes: Any) -> Schedule:
        """The legal schedule that is nearest to `start`, or the default, with these changes."""
        return self._space.settle(replace(start or self.default, **genes))

    def build(
        self, schedule: Schedule, change: Callable[[Convolution], Convolution] = lambda same: same
    ) -> Run:
        """Generates the code, and compares it with torch. What it gives runs only the layer."""
        if not isinstance(schedule, Schedule) or schedule not in self._space:
            raise InputError(f"{schedule} is not a legal schedule for this layer.")
        program = list(self._lowered(lambda _: schedule).program)
        for n, item in enumerate(program):
            if isinstance(item, Step) and isinstance(item.kernel, Convolution):
                program[n] = replace(item, kernel=change(item.kernel))
                step = sum(isinstance(earlier, Step) for earlier in program[:n])
        (source,), (result,) = self._graph.inputs, self._graph.output_names
        executor = Executor(plan := assemble(program, self.target), 1, [result])
        check_answer("this schedule", executor.run({source.name: self._x})[result], self._wanted)
        workspace = Workspace(plan, 1)
        workspace.memory.fill(0)  # untouched pages would all be the system's one page of zeros
        return partial(executor.walk, range(step, step + 1), workspace)


def timed(runs: Mapping[str, Run], rounds: int = 7) -> pd.DataFrame:
    """By turns, and on the tuner's clock, since a class shares its machines. For one thread.

    `spread` is the distance between the quartiles of the rounds.
    """
    stopwatch, turns = Stopwatch(target_named("host"), 1), []
    stopwatch.warm_up()

    def turn(run: Run) -> float:  # its first call refills the caches
        return 1e3 * min(map(stopwatch.time, [run] * 3))

    for _ in range(rounds):
        turns.append([stopwatch.undisturbed(partial(turn, run)) for run in runs.values()])
    timings = list(map(Timing, zip(*turns, strict=True)))
    columns = {"ms": [t.median for t in timings], "spread": [t.spread for t in timings]}
    return pd.DataFrame(columns, index=list(runs)).round(3)
