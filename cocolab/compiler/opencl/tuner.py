"""Tunes layers on a device. Each climbs from its best schedule so far, a few changes at a time."""

import math
import random
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from time import perf_counter
from typing import Any

import torch

from cocolab.compiler.opencl import records
from cocolab.compiler.opencl.device import DeviceError
from cocolab.compiler.opencl.kernels.convolution import Schedule
from cocolab.compiler.opencl.precision import TOLERANCES
from cocolab.compiler.opencl.runner import Action, DevicePlan, Download, Runner, Upload
from cocolab.compiler.opencl.tasks import Task
from cocolab.errors import CocolabWarning
from cocolab.measure.agreement import relative_error
from cocolab.measure.timing import BusyError, Retakes, clearly_faster, median_ratio
from cocolab.support.progress import checkpoint, track
from cocolab.tuning.report import Outcome, Report, Trial
from cocolab.tuning.tuner import has_an_answer

LAPS, CONFIRMING_LAPS = 3, 11
MOST_MISSES = 60  # trials without a new best, after which a layer's search is over
_SEARCHING = 0.85  # of the budget
_SHORTEST_LAP, _MOST_LAUNCHES = 2e-3, 64  # seconds, so that waiting for the queue counts for little


def tune(tasks: Sequence[Task], budget: float) -> tuple[dict[str, Schedule], Report]:
    """Search for schedules, and give those that were kept, by key, and how they were found."""
    try:
        return _search(tasks, budget)
    except BusyError as error:
        warnings.warn(f"Nothing was tuned. {error}", CocolabWarning, stacklevel=1)
        return {}, Report()


def _search(tasks: Sequence[Task], budget: float) -> tuple[dict[str, Schedule], Report]:
    start, alike = perf_counter(), dict[str, list[Task]]()
    for task in tasks:
        record = records.look_up(task)
        if (record is None or record.budget < budget) and has_an_answer(task.storage):
            alike.setdefault(task.key, []).append(task)
    retakes = Retakes(wall_only=True)
    searches = [Search(same, start, retakes) for same in alike.values()]
    deadline = _SEARCHING * budget
    for second in track(range(math.ceil(deadline)), "Tuning"):
        while going := [search for search in searches if not search.is_over]:
            if perf_counter() - start >= min(second + 1, deadline):
                break
            checkpoint()
            min(going, key=lambda search: search.spent_share).advance()
    tried = [search for search in searches if search.trials]
    outcomes = tuple(search.confirmed() for search in tried)
    kept: dict[str, Any] = {s.task.key: o.kept for s, o in zip(tried, outcomes, strict=True)}
    for search in tried:
        records.store(search.task, records.Record(kept[search.task.key], budget))
    times = sum(each.default_ms for each in outcomes), sum(each.kept_ms for each in outcomes)
    return kept, Report(outcomes, *times, perf_counter() - start)


class LayerTimer:
    """One layer alone under one schedule, with its answer for random inputs."""

    def __init__(self, task: Task, schedule: Schedule) -> None:
        launch = task.launch(schedule)
        if not task.device.takes(launch):
            raise DeviceError(f"{schedule} is beyond the limits of {task.device.name}.")
        buffers = dict.fromkeys(place.buffer for place in (task.source, task.residual) if place)
        uploads = [Upload(str(number), buffer.place) for number, buffer in enumerate(buffers)]
        actions: tuple[Action, ...] = (*uploads, launch, Download("result", task.result))
        self._runner = Runner(DevicePlan(task.device, task.numbers, actions), ["result"])
        generator = torch.Generator().manual_seed(0)
        inputs = {name: torch.randn(place.shape, generator=generator) for name, place in uploads}
        self.schedule, self.answer = schedule, self._runner.run(inputs)["result"]

    def seconds(self, launches: int) -> float:
        start = perf_counter()
        self._runner.repeat(launches)
        return (perf_counter() - start) / launches


class Search:
    """A hill climb for the schedule of layers that are alike."""

    def __init__(self, tasks: list[Task], start: float, retakes: Retakes) -> None:
        self.task, self._tasks, self._start = tasks[0], tasks, start
        self._retakes = retakes
        self.trials: list[Trial] = []
        self._random, self._tried = random.Random(0), set[Schedule]()
        self._best: LayerTimer | None = None
        self._ratio, self._spent, self._misses = 1.0, 0.0, 0
        record = records.look_up(self.task)
        self._earlier = record.schedule if record else None

    @property
    def is_over(self) -> bool:
        return self._misses >= MOST_MISSES

    @property
    def spent_share(self) -> float:
        """The time that it has had, for each unit of its layers' work. The lowest goes next."""
        work = self.task.layer.kept * math.prod(self.task.outputs) * len(self._tasks)
        return (self._spent + 0.01) / max(1, work)

    def advance(self) -> None:
        start, best = perf_counter(), self._best or self._default
        self._misses += 1
        if (schedule := self._untried(best.schedule)) is None:
            self._misses = MOST_MISSES
        elif timer := self._checked(schedule):
            ratio = self._ratio * median_ratio(*self._race(timer, best, LAPS))
            if ratio < self._ratio:
                self._best, self._ratio, self._misses = timer, ratio, 0
            self._note(schedule, ratio)
        self._spent += perf_counter() - start

    def confirmed(self) -> Outcome:
        """Time the best schedule against the default, and say which is kept.

        The best of many was partly lucky, so it must beat the default again, and clearly.
        """
        best = self._best or self._default
        tuned, usual = self._race(best, self._default, CONFIRMING_LAPS if self._best else 1)
        wins = best is not self._default and clearly_faster(tuned, usual)
        default_ms = 1e3 * statistics.median(usual) * len(self._tasks)
        schedules: tuple[Any, Any] = self.task.default, (best if wins else self._default).schedule
        return Outcome(
            tuple(task.layer.name for task in self._tasks),
            *schedules,
            default_ms,
            default_ms * (median_ratio(tuned, usual) if wins else 1),
            tuple(self.trials),
        )

    @cached_property
    def _default(self) -> LayerTimer:
        self._tried.add(self.task.default)
        return LayerTimer(self.task, self.task.default)

    @cached_property
    def _launches(self) -> int:
        return min(_MOST_LAUNCHES, math.ceil(_SHORTEST_LAP / max(self._default.seconds(1), 1e-9)))

    def _untried(self, best: Schedule) -> Schedule | None:
        options = {part: values for part, values in self.task.options.items() if len(values) > 1}
        candidate = self._earlier or best
        for _ in range(200):
            if candidate not in self._tried and self.task.allows(candidate):
                self._tried.add(candidate)
                return candidate
            parts = self._random.choices(list(options), k=self._random.randint(1, 3))
            candidate = replace(best, **{p: self._random.choice(options[p]) for p in parts})
        return None

    def _checked(self, schedule: Schedule) -> LayerTimer | None:
        try:
            timer = LayerTimer(self.task, schedule)
        except DeviceError:  # too large for the device, which some drivers say only at the launch
            return None
        if (
            relative_error(timer.answer, self._default.answer)
            <= TOLERANCES[self.task.numbers.stored]
        ):
            return timer
        if all(trial.ratio for trial in self.trials):
            message = f"Tuning {self.task.layer.name!r}: {schedule} gave another answer than the "
            warnings.warn(f"{message}default, and is not used.", CocolabWarning, stacklevel=1)
        self._note(schedule, None)
        return None

    def _race(
        self, timer: LayerTimer, rival: LayerTimer, laps: int
    ) -> tuple[list[float], list[float]]:
        """Time two schedules by turns. A disturbed lap is taken again for both."""

        def lap(_: object) -> tuple[float, float]:
            return timer.seconds(self._launches), rival.seconds(self._launches)

        pairs = [self._retakes.take(lap) for _ in range(laps)]
        return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]

    def _note(self, schedule: Any, ratio: float | None) -> None:
        self.trials.append(Trial(perf_counter() - self._start, schedule, ratio, self._ratio))
