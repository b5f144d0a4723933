"""Each layer's options, with their times and damages, and the best choice under either budget."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cocolab.explore.budget.choice import Choice
from cocolab.explore.budget.space import Entry, Space
from cocolab.pruning.allocation.levels import least_damage


class Option(NamedTuple):
    """One way to run a layer."""

    family: str
    share: float  # of the weights, that it keeps
    entry: Entry
    precision: str
    time: float  # as a share of the whole network's, dense and in its usual precision
    damage: float = 0.0


class Selection(dict[str, Option]):
    """An option for each layer."""

    @property
    def time(self) -> float:
        return sum(option.time for option in self.values())

    @property
    def damage(self) -> float:
        return sum(option.damage for option in self.values())


@dataclass(frozen=True)
class Menu:
    """The options by layer. Each layer's first is dense, in the precision that most will have."""

    space: Space
    options: Mapping[str, list[Option]]
    rows: Mapping[str, list[str]]  # what the compiler calls each layer
    feeders: Mapping[str, Collection[str]]  # the layers that shrink when one drops channels
    rounds_freely: bool = True  # so that float32 is wanted only where it is quicker
    unmeasured: Collection[str] = ()  # the layers that would gain, but whose damage is unknown

    @property
    def dense(self) -> Selection:
        return Selection({name: own[0] for name, own in self.options.items()})

    def within_time(self, time: float) -> Selection:
        """The selection of least damage that takes no longer, or else the quickest."""
        return self._consistent(lambda times, damages: least_damage(times, damages, time))

    def within_damage(self, damage: float) -> Selection:
        """The quickest selection that does no more damage."""
        return self._consistent(lambda times, damages: least_damage(damages, times, damage))

    def choice(self, selection: Selection) -> Choice:
        entries = {name: option.entry for name, option in selection.items() if option.entry}
        recipe = self.space.recipe_with(entries)
        precisions = {selection[name].precision for name, rows in self.rows.items() if rows}
        if "int8" not in precisions:
            return Choice(recipe, min(precisions, default="float32"))
        floats = (
            row for k, own in self.rows.items() for row in own if selection[k].precision != "int8"
        )
        return Choice(recipe, "int8", tuple(dict.fromkeys(floats)))

    def _consistent(self, solve: Callable[..., dict[str, int]]) -> Selection:
        """Solve the knapsack, and again without the lesser of any two options that clash.

        A sparse layer keeps its dead filters, so the layer that it feeds cannot drop channels.
        """
        options = dict(self.options)
        while True:
            times = {name: np.array([o.time for o in own]) for name, own in options.items()}
            damages = {name: np.array([o.damage for o in own]) for name, own in options.items()}
            chosen = Selection({k: options[k][n] for k, n in solve(times, damages).items()})
            clashes = [
                (reader, feeder)
                for reader, feeders in self.feeders.items()
                for feeder in feeders
                if self.drops_channels(chosen[reader]) and self._is_sparse(chosen[feeder])
            ]
            if not clashes:
                return chosen
            for reader, feeder in clashes:
                saved = {k: options[k][0].time - chosen[k].time for k in (reader, feeder)}
                name = min(saved, key=saved.__getitem__)
                is_ruled_out = self.drops_channels if name == reader else self._is_sparse
                options[name] = [each for each in options[name] if not is_ruled_out(each)]

    def drops_channels(self, option: Option) -> bool:
        return bool(option.entry and option.entry.get("scheme", self.space.scheme) == "channel")

    def _is_sparse(self, option: Option) -> bool:
        return option.entry is not None and not self.drops_channels(option)
