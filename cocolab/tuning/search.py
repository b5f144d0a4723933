"""The search for one task: each generation is built, checked, and timed beside the default."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from cocolab.errors import CocolabWarning
from cocolab.kernels.convolution.layer import Schedule
from cocolab.measure.timing import median_ratio
from cocolab.support.progress import checkpoint
from cocolab.tuning.estimator import Observation
from cocolab.tuning.genetic import Genetic
from cocolab.tuning.layer_timer import LayerTimer
from cocolab.tuning.network_timer import NetworkTimer
from cocolab.tuning.records import stored_schedule
from cocolab.tuning.report import Trial
from cocolab.tuning.space import Space
from cocolab.tuning.stopwatch import Stopwatch
from cocolab.tuning.task import Task

LAPS = 5
_HOPELESS = 1.3  # times the default; a schedule that is this slow for two laps runs no more


class Search:
    def __init__(self, task: Task, network: NetworkTimer, stopwatch: Stopwatch) -> None:
        self.task, self._network, self._stopwatch = task, network, stopwatch
        self.genetic = Genetic(Space(task), seeds=[stored_schedule(task)])
        self.trials: list[Trial] = []
        self.seconds = 0.0

    def advance(self, history: Sequence[Observation], deadline: float) -> None:
        """Try one generation. The best so far runs again with it, so that luck wears off."""
        start, genetic = self._stopwatch.elapsed, self.genetic
        children = self._checked(genetic.generation(history), deadline)
        if children:
            timers = {self.task.default: self._default} | children
            if genetic.best not in timers:
                timers[genetic.best] = LayerTimer(self.task, genetic.best)
            ratios = self._race(timers)
            for schedule, ratio in ratios.items():
                genetic.tell(schedule, ratio)
            for schedule in children:
                self._note(schedule, ratios[schedule])
        self.seconds += self._stopwatch.elapsed - start

    @cached_property
    def _default(self) -> LayerTimer:
        return LayerTimer(self.task, self.task.default)

    @cached_property
    def _answer(self) -> np.ndarray:
        return self._default.answer()

    def _checked(self, schedules: list[Schedule], deadline: float) -> dict[Schedule, LayerTimer]:
        timers = {}
        for schedule in schedules:
            checkpoint()
            if (timer := LayerTimer(self.task, schedule)).gives(self._answer):
                timers[schedule] = timer
            else:
                self._reject(schedule)
            if self._stopwatch.elapsed > deadline:
                break
        return timers

    def _reject(self, schedule: Schedule) -> None:
        if all(trial.ratio for trial in self.trials):
            message = f"Tuning {self.task.layer.name!r}: {schedule} gave another answer than the "
            warnings.warn(f"{message}default, and is not used.", CocolabWarning, stacklevel=1)
        self.genetic.reject(schedule)
        self._note(schedule, None)

    def _race(self, timers: dict[Schedule, LayerTimer]) -> dict[Schedule, float]:
        times: dict[Schedule, list[float]] = {schedule: [] for schedule in timers}
        default = times[self.task.default]
        self._stopwatch.warm_up()
        for lap in range(LAPS):
            checkpoint()
            for schedule, taken in times.items():
                if lap < 2 or min(taken) < _HOPELESS * min(default[:2]) or taken is default:
                    taken.append(self._stopwatch.undisturbed(partial(self._lap, timers[schedule])))
        return {s: median_ratio(taken, default[: len(taken)]) for s, taken in times.items()}

    def _lap(self, timer: LayerTimer) -> float:
        self._network.run_preceding(self.task)
        return timer.seconds(self._stopwatch)

    def _note(self, schedule: Schedule, ratio: float | None) -> None:
        best = self.genetic.ratio(self.genetic.best)
        self.trials.append(Trial(self._stopwatch.elapsed, schedule, ratio, best))
