"""What the compiler can tell the pruner: the time of a recipe, and of each layer at each rate."""

import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from cocolab.compiler import Compiled, compile
from cocolab.compiler.flags import Flags
from cocolab.explore.profile import LayerTime, profile
from cocolab.measure.timing import by_turns, race
from cocolab.pruning import Recipe, prune
from cocolab.pruning.allocation.levels import nearest
from cocolab.pruning.allocation.spreading import Costs, Survey
from cocolab.pruning.analysis.advice import ReachWarning
from cocolab.pruning.layers import Kind, PrunableLayer
from cocolab.support.progress import track

TIMED_SHARES = (1, 2 / 3, 4 / 9, 0.3, 0.2, 0.12, 0.06, 0.02)
ROUNDS, PROFILES = 7, 3


@dataclass(frozen=True)
class MeasuredLatency:
    """Times recipes on this machine.

    Pruning by magnitude stands in for any method, as it leaves as many weights.
    """

    model: nn.Module
    example: Tensor
    flags: Flags
    scheme: str | None = field(default=None, kw_only=True)
    where: ClassVar[str] = "on this machine"

    def latency(self, recipe: Recipe) -> float:
        return race({0: partial(self._compiled(recipe), self.example)}, ROUNDS)[0].median

    def costs(self, survey: Survey) -> Costs:
        """Each layer's milliseconds at each level: measured at a few, with lines between."""
        networks = [self._compiled(survey.at_share(s)) for s in track(TIMED_SHARES, "Compiling")]
        runs = by_turns(dict(enumerate(networks)), partial(self._times, survey=survey), PROFILES)
        quickest = np.min(list(runs.values()), axis=1)  # by share, then by layer
        costs = {}
        for each, times in zip(survey.options.values(), quickest.T, strict=True):
            shares = [nearest(each.levels, share).share for share in TIMED_SHARES]
            costs[each.layer.name] = np.interp(each.shares, shares[::-1], times[::-1])
        return costs

    def checked(self, recipe: Recipe) -> Recipe:
        """The recipe that was chosen. Its latency was timed, so there is nothing to warn of."""
        return recipe

    def _compiled(self, recipe: Recipe, **options: Any) -> Compiled:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReachWarning)
            pruned = prune(
                self.model, recipe, scheme=self.scheme, example=self.example, method="magnitude"
            )
        return compile(pruned, self.example, **vars(self.flags) | {"tune": 0}, **options)

    def _profile(self, network: Compiled) -> list[LayerTime]:
        return profile(network, self.example, self.flags.threads)

    def _times(self, network: Compiled, survey: Survey) -> list[float]:
        """Each surveyed layer's time. The matrices of one module share its time, by their work."""
        times = dict.fromkeys(survey.options, 0.0)
        for row in self._profile(network):
            work = {k: each.work for k, each in survey.options.items() if _runs_in(each.layer, row)}
            for name, amount in work.items():
                times[name] += row.ms * amount / sum(work.values())
        return list(times.values())


def _runs_in(layer: PrunableLayer, row: LayerTime) -> bool:
    """Whether the row's time includes the layer's. Attention runs its own output projection."""
    is_projection = layer.kind is Kind.INNER and layer.is_called(f"{row.name}.out_proj")
    return is_projection or layer.is_called(row.name)
