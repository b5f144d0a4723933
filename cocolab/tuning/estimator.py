"""Predicts how a schedule's time compares with the default's, so that few need to be timed.

It is a ridge regression from the features of a schedule, less the default's, to the logarithm of
that ratio. Its prior is the cost model. The trials of other layers and machines
correct that, and the layer's own soon outweigh them.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.convolution.methods import METHODS, SUBSTITUTES
from cocolab.kernels.convolution.patch import Patch
from cocolab.kernels.kernel import ceil_div
from cocolab.tuning.space import Space

# The logarithms of sizes, whose best value lies between the extremes; then the rest.
_SIZES = ("rows", "cols", "filters", "sums", "patch", "channels", "filter_blocks", "chunks")
_OTHERS = ("cost", "overlap", "live_taps", "unroll", "pool", "packed", "filters_first")
_METHODS = tuple(method.name for method in SUBSTITUTES)
FEATURES = (*_SIZES, *_OTHERS, *_METHODS, *(f"{size} squared" for size in _SIZES))

_PRIOR = {"cost": 0.7, "overlap": 0.3, "patch squared": 0.03, "filter_blocks": 0.03}
# Each is worth so many of the layer's own trials: the prior, and at most, all of the history.
_PRIOR_WORTH, _HISTORY_WORTH = 0.3, 12
_UNLIKE_WORTH = 0.1  # a trial of another kind of layer, beside one of this kind
_HOPELESS = 0.7  # how much slower than this a schedule is, is not worth fitting


class Observation(NamedTuple):
    """One trial, in terms that hold for any layer and machine."""

    kind: str
    features: Sequence[float]
    log_ratio: float


class Estimator:
    def __init__(self, space: Space) -> None:
        self._space, self._known = space, dict[Schedule, np.ndarray]()
        layer = space.task.layer
        self._kind = f"{layer.storage} {space.task.default.method} {layer.weight[2]}"
        self._weights = self._prior = np.array([_PRIOR.get(name, 0.0) for name in FEATURES])

    def observation(self, schedule: Schedule, ratio: float) -> Observation:
        return Observation(self._kind, self._features(schedule).round(3).tolist(), math.log(ratio))

    def fit(self, own: Sequence[Observation], history: Sequence[Observation]) -> None:
        if not (observed := [*own, *history]):
            return
        likeness = np.array([1 if past.kind == self._kind else _UNLIKE_WORTH for past in history])
        likeness = likeness * _HISTORY_WORTH / max(likeness.sum(), 2 * _HISTORY_WORTH)
        worth = np.concatenate([np.ones(len(own)), likeness])
        x = np.array([each.features for each in observed])
        y = np.minimum([each.log_ratio for each in observed], _HOPELESS)
        # With einsum, as a matrix product would wake threads that spin while kernels are timed.
        weighted = x * worth[:, None]
        gram = np.einsum("ni,nj->ij", weighted, x) + _PRIOR_WORTH * np.eye(len(FEATURES))
        moments = np.einsum("ni,n->i", weighted, y) + _PRIOR_WORTH * self._prior
        self._weights = np.linalg.solve(gram, moments)

    def predict(self, schedule: Schedule) -> float:
        return float(self._features(schedule) @ self._weights)

    def _features(self, schedule: Schedule) -> np.ndarray:
        if schedule not in self._known:
            own, sizes = self._describe(schedule), slice(len(_SIZES))
            change = own - self._default
            # Each method has its own best sizes, and in some the genes count other things.
            change[sizes] = (own - self._usual[schedule.method])[sizes]
            self._known[schedule] = np.concatenate([change, change[sizes] ** 2])
        return self._known[schedule]

    @cached_property
    def _default(self) -> np.ndarray:
        return self._describe(self._space.task.default)

    @cached_property
    def _usual(self) -> dict[str, np.ndarray]:
        """The schedule that each method takes without tuning."""
        task = self._space.task
        return {name: self._describe(METHODS[name].schedule(task)) for name in self._space.tiles}

    def _describe(self, schedule: Schedule) -> np.ndarray:
        layer, method = self._space.task.layer, METHODS[schedule.method]
        sides = schedule.rows, schedule.cols
        values = vars(schedule) | {
            "sums": math.prod(sides) * schedule.filters,
            "patch": Patch.under(layer.windows, *sides).cells * schedule.channels,
            "cost": 1,
            "overlap": 1,
        }
        if method.cost_guides_search:
            values["cost"] = method.cost(layer, schedule) / self._least_costs[method.name]
        if whole := method.tiled(layer):
            covered = math.prod(map(ceil_div, whole, sides)) * math.prod(sides)
            values["overlap"] = covered / math.prod(whole)
        numbers = [values[name] for name in (*_SIZES, *_OTHERS)]
        numbers += [method.name == name for name in _METHODS]
        return np.array([n if isinstance(n, bool) else math.log(n) for n in numbers], float)

    @cached_property
    def _least_costs(self) -> dict[str, float]:
        """Each method's best tile's. A cost ranks the tiles of one method, but not the methods."""
        return {
            name: min(METHODS[name].cost(self._space.task.layer, tile) for tile in tiles)
            for name, tiles in self._space.tiles.items()
            if METHODS[name].cost_guides_search
        }
