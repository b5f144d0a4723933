"""One pattern convolution, compiled under any schedule that a lesson wants to try."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor, nn

from cocolab.compiler.flags import Flags
from cocolab.compiler.stages import lower
from cocolab.errors import InputError
from cocolab.graph import capture
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.kernel import Step
from cocolab.kernels.targets import target_named
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import Timing, by_turns
from cocolab.runtime.executor import Executor, Workspace
from cocolab.runtime.plan import assemble
from cocolab.tuning.space import Space
from cocolab.tuning.stopwatch import Stopwatch

Run = Callable[[], object]


class OneLayer:
    """A convolution for one thread of this machine. `default` is the compiler's own schedule."""

    def __init__(self, convolution: nn.Conv2d, x: Tensor) -> None:
        flags = Flags(threads=1, storage="fkw")
        self._x, self._wanted = x, convolution(x).detach()
        self._lowered = partial(lower, capture(convolution, x), flags)
        (task,) = self._lowered(scheduler=lambda task: task.default).tasks.values()
        self._space = Space(task)
        self.layer, self.target, self.default = task.layer, task.target, task.default

    def schedule(self, start: Schedule | None = None, **genes: Any) -> Schedule:
        """The legal schedule that is nearest to `start`, or the default, with these changes."""
        return self._space.settle(replace(start or self.default, **genes))

    def build(
        self, schedule: Schedule, change: Callable[[Convolution], Convolution] = lambda same: same
    ) -> Run:
        """Generate the code, check it against torch, and give a function that runs the layer."""
        if not isinstance(schedule, Schedule) or schedule not in self._space:
            raise InputError(f"{schedule} is not a legal schedule for this layer.")
        lowering = self._lowered(scheduler=lambda _: schedule)
        graph, program = lowering.graph, lowering.program
        for n, item in enumerate(program):
            if isinstance(item, Step) and isinstance(item.kernel, Convolution):
                program[n] = replace(item, kernel=change(item.kernel))
                step = sum(isinstance(earlier, Step) for earlier in program[:n])
        (source,), (result,) = graph.inputs, graph.output_names
        executor = Executor(plan := assemble(program, self.target), 1, [result])
        check_answer("this schedule", executor.run({source.name: self._x})[result], self._wanted)
        workspace = Workspace(plan, 1)
        workspace.memory.fill(0)  # untouched pages would all be the system's one page of zeros
        return partial(executor.walk, range(step, step + 1), workspace)


def timed(runs: Mapping[str, Run], rounds: int = 7) -> pd.DataFrame:
    """Time the runs by turns, on one thread and the tuner's clock, as a class shares machines.

    `spread` is the distance between the quartiles of the rounds.
    """
    stopwatch = Stopwatch(target_named("host"), 1)
    stopwatch.warm_up()

    def turn(run: Run) -> float:  # its first call refills the caches
        return 1e3 * min(map(stopwatch.time, [run] * 3))

    turns = by_turns(runs, lambda run: stopwatch.undisturbed(partial(turn, run)), range(rounds))
    timings = [Timing(tuple(each)) for each in turns.values()]
    columns = {"ms": [t.median for t in timings], "spread": [t.spread for t in timings]}
    return pd.DataFrame(columns, index=list(runs)).round(3)
