"""Finds how much damage a budget allows, by making choices for real and scoring them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.compiler import Compiled
from cocolab.explore.budget.choice import DENSE, Choice
from cocolab.explore.budget.judge import Judge, Loss
from cocolab.explore.budget.loss_curve import LossCurve
from cocolab.explore.budget.menu import Menu, Selection
from cocolab.explore.budget.records import Records
from cocolab.explore.budget.search import Made, Search
from cocolab.measure.timing import LEAST_GAIN, clearly_faster, median_ratio
from cocolab.support.pool import Failure, open_pool
from cocolab.support.progress import track

AIM = 0.92  # of the budget, since a choice that misses it by a little is lost work
USUAL_TRIALS, MOST_TRIALS = 4, 10  # if one that prunes holds; if none does
BACKING_OFF = 0.75
LAST_ROUNDS = 15
MOST_GROWTH = 6  # of the damage, beyond any that has been tried
WORST_GUESS = 10  # how many times too small the first guess at the damage may be


class Trial(NamedTuple):
    choice: Choice
    loss: Loss
    time: float  # over that of the dense network in float32


class Point(NamedTuple):
    """A place on the front."""

    choice: Choice
    time: float
    loss: float
    checked: bool  # or else its loss is an estimate


@dataclass(frozen=True)
class Judging:
    """What a worker needs for a trial."""

    search: Search
    judge: Judge

    def attempt(self, choice: Choice) -> tuple[Made, Loss]:
        made = self.search.make(choice)
        return made, self.judge.loss(made.compiled)


class Trials:
    """The trials so far. Of their networks, it keeps the unpruned ones and the best that holds."""

    def __init__(
        self, judging: Judging, dense: Made, records: Records, client: Any, *, may_be_dense: bool
    ) -> None:
        self._judging, self.judge, self._timer = judging, judging.judge, judging.search.timer
        self._records, self._client = records, client
        self._reference = self._timer.network(DENSE, dense.compiled)
        self.done = {DENSE: Trial(DENSE, self.judge.no_loss(), 1.0 if may_be_dense else math.inf)}
        self.networks = {DENSE: dense}
        self.selections: dict[Choice, Selection] = {}
        self._unpruned = [DENSE]

    @property
    def rounded(self) -> Compiled | None:
        in_int8 = (each for each in self._unpruned if each.precision == "int8")
        return next((self.networks[each].compiled for each in in_int8), None)

    def best(self, *, made: bool = False) -> Trial:
        """The quickest that keeps the budget, perhaps only among those whose network is at hand."""
        held = (trial for trial in self.done.values() if self.judge.holds(trial.loss))
        return min(
            (trial for trial in held if not made or trial.choice in self.networks),
            key=lambda trial: trial.time,
        )

    def start(self, precision: str) -> Trial:
        """Try a precision, with no zeros but those that the user's recipe fixes."""
        search = self._judging.search
        choice = search.unpruned(precision)
        if precision == "float32" and not search.space.prunes(choice.recipe):
            return self.done[DENSE]
        made, loss = self._judging.attempt(choice)
        self._unpruned.append(choice := search.as_made(choice, made.compiled))
        return self._note(choice, made, loss)

    def winner(self) -> Trial | None:
        """Race those that hold. One that loses more must be clearly quicker to win."""
        trials = map(self.done.__getitem__, self.networks)
        held = [t.choice for t in trials if self.judge.holds(t.loss) and t.time < math.inf]
        networks = (self._timer.network(each, self.networks[each].compiled) for each in held)
        times = dict(zip(held, self._timer.race(*networks, rounds=LAST_ROUNDS), strict=True))
        best = None
        for choice in sorted(held, key=lambda each: self.done[each].loss.damage):
            if best is None or clearly_faster(times[choice].rounds, times[best].rounds):
                best = choice
        return self.done[best] if best else None

    def points(self) -> list[Point]:
        timed = (trial for trial in self.done.values() if trial.time < math.inf)
        return [Point(choice, time, loss.value, checked=True) for choice, loss, time in timed]

    def time_of(self, choice: Choice, network: Compiled | None = None) -> float:
        """The choice's time over the dense network's."""
        ours, theirs = self._timer.race(self._timer.network(choice, network), self._reference)
        return median_ratio(ours.rounds, theirs.rounds)

    def close_in(self, menu: Menu) -> None:
        """Try choices until one nearly spends the budget, or none would be quicker."""
        plain = menu.choice(menu.dense)
        self.selections[plain if plain in self.done else DENSE] = menu.dense
        with open_pool(self._judging, self._client) as pool:
            for number in track(range(MOST_TRIALS), "Trying choices"):
                wave = self._next(menu, number, pool.size)
                if not wave:
                    break
                for choice in wave:
                    if not self._recalled(choice):
                        pool.start(choice, Judging.attempt, choice)
                # Nothing is timed until all workers rest.
                for choice, outcome in [pool.next_finished() for _ in range(pool.busy)]:
                    if isinstance(outcome, Failure):
                        raise outcome.error
                    self._note(choice, *outcome)
        while (best := self.best()).choice not in self.networks:  # it was only recalled
            self._note(best.choice, *self._judging.attempt(best.choice))

    def curve(self, measure: Callable[[Loss], float]) -> LossCurve:
        """What the trials so far say of the loss at each damage."""
        tried = self.selections.keys() & self.done.keys()
        points = [(self.selections[c].damage, measure(self.done[c].loss)) for c in tried]
        damage, loss = max(points)
        if not self._has_pruned or damage == 0:  # rounding alone says little about pruning
            allowed = self.judge.budget.allowed or 1.0
            points.append((damage + self.judge.damage_for(allowed), loss + allowed))
        return LossCurve(points, self.judge.power)

    @property
    def _has_pruned(self) -> bool:
        return any(choice not in self._unpruned for choice in self.selections)

    def _next(self, menu: Menu, number: int, count: int) -> list[Choice]:
        """So many choices that are new, and should be quicker than the best that holds."""
        best = self.best().choice
        if number >= USUAL_TRIALS and best not in self._unpruned:
            return []
        aim = AIM * self.judge.budget.allowed * BACKING_OFF ** max(0, number + 1 - USUAL_TRIALS)
        target = self.curve(self.judge.bound).damage_at(aim, MOST_GROWTH)
        to_beat = (
            (1 - LEAST_GAIN) * self.selections[best].time if best in self.selections else math.inf
        )
        found: dict[Choice, Selection] = {}
        for damage in target * BACKING_OFF ** (np.arange(count) - count // 2):
            selection = menu.within_damage(damage)
            while self._has_failed(choice := menu.choice(selection)):
                safer = menu.within_damage(BACKING_OFF * selection.damage)
                if safer.damage >= selection.damage:
                    break
                selection = safer
            if choice not in self.done and selection.time < to_beat:
                found[choice] = selection
        if not found and not self._has_pruned:  # a mere guess should not rule out all pruning
            least = menu.within_time(to_beat)
            if least.time < to_beat and least.damage < WORST_GUESS * target:
                found = {
                    choice: least for choice in [menu.choice(least)] if choice not in self.done
                }
        self.selections |= found
        return list(found)

    def _has_failed(self, choice: Choice) -> bool:
        return choice in self.done and not self.judge.holds(self.done[choice].loss)

    def _note(self, choice: Choice, made: Made, loss: Loss) -> Trial:
        trial = self.done[choice] = Trial(choice, loss, self.time_of(choice, made.compiled))
        self._records.put(self._key(choice), [list(loss), trial.time])
        self.networks[choice] = made
        wanted = {*self._unpruned, self.best(made=True).choice}
        self.networks = {each: kept for each, kept in self.networks.items() if each in wanted}
        return trial

    def _recalled(self, choice: Choice) -> bool:
        if known := self._records.get(self._key(choice)):
            self.done[choice] = Trial(choice, Loss(*known[0]), known[1])
        return bool(known)

    def _key(self, choice: Choice) -> Sequence[Any]:
        budget = self.judge.budget
        return ["trial", choice.to_json(), budget.kind, budget.metric]
