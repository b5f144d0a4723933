"""The genetic search over one task's schedules. It proposes them, and is told how they did."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cocolab.kernels.convolution.layer import Schedule
from cocolab.tuning.estimator import Estimator, Observation
from cocolab.tuning.space import GENES, Space, nearest

POPULATION, TOURNAMENT, MUTATION = 12, 3, 0.18
BRED, TIMED = 40, 4  # children in a generation, and how many of them are tried
PATIENCE = 20  # generations without a new best, after which the search is over
_DOUBT = 0.03  # the handicap of a schedule that has been timed once, and may have been lucky


def _code(schedule: Schedule) -> Schedule:
    """The schedule without the genes that a kernel takes as data."""
    return replace(schedule, channels=1, filter_blocks=1, filters_first=False, chunks=1)


class Genetic:
    def __init__(self, space: Space, seeds: Sequence[Schedule] = ()) -> None:
        self._space, self._default = space, space.task.default
        self._estimator, self._random = Estimator(space), random.Random(0)
        self._ratios: dict[Schedule, list[float]] = {self._default: [1.0]}
        self._wrong: set[Schedule] = set()
        self._seeds, self._stalled = list(seeds), 0

    @property
    def is_over(self) -> bool:
        return self._stalled >= PATIENCE

    @property
    def best(self) -> Schedule:
        return min(self._ratios, key=self._fitness)

    def ratio(self, schedule: Schedule) -> float:
        """A schedule's time over the default's."""
        return statistics.median(self._ratios[schedule])

    def observations(self) -> list[Observation]:
        tried = [schedule for schedule in self._ratios if schedule != self._default]
        return [self._estimator.observation(each, self.ratio(each)) for each in tried]

    def generation(self, history: Sequence[Observation]) -> list[Schedule]:
        """The children that promise most, and one by chance, in case the estimator is wrong.

        Generating code takes longer than timing it, so those that need none have two places.
        """
        self._estimator.fit(self.observations(), history)
        population = sorted(self._ratios, key=self._fitness)[:POPULATION]
        children = self._untried([self._child(population) for _ in range(BRED)])
        ranked, generated = (
            sorted(children, key=self._estimator.predict),
            set(map(_code, population)),
        )
        cheap = [child for child in ranked if _code(child) in generated]
        promising = self._untried([*cheap[:2], *ranked])[: TIMED - 1]
        chosen = self._untried([*self._seeds, *self._founders(), *promising, *children])[:TIMED]
        self._stalled = self._stalled + 1 if chosen else PATIENCE
        return chosen

    def tell(self, schedule: Schedule, ratio: float) -> None:
        is_new = schedule not in self._ratios
        self._ratios.setdefault(schedule, []).append(ratio)
        if is_new and schedule == self.best:
            self._stalled = 0

    def reject(self, schedule: Schedule) -> None:
        self._wrong.add(schedule)

    def _fitness(self, schedule: Schedule) -> float:
        return self.ratio(schedule) + _DOUBT / math.sqrt(len(self._ratios[schedule]))

    def _untried(self, schedules: list[Schedule]) -> list[Schedule]:
        return [s for s in dict.fromkeys(schedules) if s not in self._ratios.keys() | self._wrong]

    def _founders(self) -> list[Schedule]:
        """The likeliest schedule of each method not yet tried, which mutation would seldom find."""
        tried = {schedule.method for schedule in (*self._ratios, *self._wrong)}
        channels = self._default.channels
        families = [
            [self._space.settle(replace(tile, channels=channels)) for tile in tiles]
            for method, tiles in self._space.tiles.items()
            if method not in tried
        ]
        # Among equals the last wins, which has the widest tile.
        return [min(reversed(family), key=self._estimator.predict) for family in families]

    def _child(self, population: list[Schedule]) -> Schedule:
        parents = [
            min(self._random.choices(population, k=TOURNAMENT), key=self._fitness) for _ in range(2)
        ]
        genes = {gene: getattr(self._random.choice(parents), gene) for gene in GENES}
        return self._space.settle(Schedule(**genes), self._mutated)

    def _mutated(self, gene: str, value: Any, options: Sequence[Any]) -> Any:
        """Pick the value itself, or at times another. A near one is likelier than a far one."""
        here = options.index(nearest(gene, value, options))
        if len(options) == 1 or self._random.random() > MUTATION:
            return options[here]
        odds = [1 / abs(n - here) if n != here else 0 for n in range(len(options))]
        return self._random.choices(options, odds)[0]
