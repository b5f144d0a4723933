"""The ways to prune one layer, from not at all to very far, and the best choice among them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cocolab.pruning.layer_recipe import LayerRecipe
from cocolab.pruning.layers import Kind, Layer
from cocolab.pruning.recipe import Recipe

RUNGS_AN_OCTAVE = 6
USUAL_TOP_RATE = 16


class Level(NamedTuple):
    share: float  # of the weights, that it keeps
    changes: dict[str, Any] | None  # the layer's entry in `Recipe.layers`


DENSE = Level(1.0, None)


def ladder(layer: Layer, rule: LayerRecipe, *, is_first: bool) -> list[Level]:
    """In falling order of share, in the shapes that the rule allows, and at least as far as it."""
    filters, channels = layer.shape[:2]
    if layer.kind is not Kind.KERNELS:
        room = min(filters / rule.block_shape[0], channels / rule.block_shape[1])
        return [DENSE, *(Level(1 / r, {"pointwise": r}) for r in _rates(rule.pointwise, room)[1:])]
    entries = range(8, rule.entries, -1) if isinstance(rule.patterns, int) else ()
    changes: list[dict[str, Any]] = [{"entries": n, "connectivity": 1.0} for n in entries]
    rates = [1.0] if is_first else _rates(rule.connectivity, min(filters, channels))
    changes += [{"connectivity": rate} for rate in rates]
    rungs = [Level(share_kept(layer, replace(rule, **change)), change) for change in changes]
    return [DENSE, *(rung for rung in rungs if rung.share < 1)]


def in_whole_pieces(share: float, pieces: float) -> float:
    """What stays of a layer that can only keep or lose each of so many filters or blocks."""
    return min(1.0, round(share * pieces) / pieces)


def coarsened(rungs: Sequence[Level], pieces: float) -> list[Level]:
    """The rungs that differ in whole pieces and keep one at least, with their true shares."""
    found: dict[float, Level] = {}
    for rung in rungs:
        share = in_whole_pieces(rung.share, pieces) if rung.changes else 1.0
        if rung.share * pieces > 0.51:  # clear of a half, which may be rounded either way
            found.setdefault(share, rung._replace(share=share))
    return list(found.values())


def share_kept(layer: Layer, rule: LayerRecipe) -> float:
    if layer.kind is not Kind.KERNELS:
        return 1 / rule.pointwise
    given = max(map(len, rule.given_patterns), default=9)
    return (rule.entries if isinstance(rule.patterns, int) else given) / 9 / rule.connectivity


def _rates(asked: float, room: float) -> list[float]:
    """Past half of its `room`, a layer would leave many filters with nothing to read."""
    top = max(asked, min(room / 2, max(USUAL_TOP_RATE, 4 * asked)))
    steps = range(math.ceil(RUNGS_AN_OCTAVE * math.log2(top)))
    return sorted({asked, top, *(round(2 ** (step / RUNGS_AN_OCTAVE), 2) for step in steps)})


def nearest(rungs: Sequence[Level], share: float) -> Level:
    return min(rungs, key=lambda rung: abs(math.log(rung.share / share)))


def with_rungs(recipe: Recipe, chosen: Mapping[str, Level]) -> Recipe:
    """A uniform recipe that spells out each layer's rung."""
    named = {name: rung.changes for name, rung in chosen.items()}
    return replace(recipe, allocation="uniform", layers={**recipe.layers, **named})


def cheapest_damage(
    costs: Mapping[str, np.ndarray], damages: Mapping[str, np.ndarray], budget: float
) -> dict[str, int]:
    """A rung for each layer: begin with the cheapest, and buy what mends most for its price.

    If even the cheapest rungs pass the budget, they are the answer.
    """
    chosen = {key: int(np.argmin(costs[key])) for key in costs}
    spare = budget - sum(costs[key][rung] for key, rung in chosen.items())
    while True:
        offers = []
        for key, now in chosen.items():
            prices, gains = costs[key] - costs[key][now], damages[key][now] - damages[key]
            for rung in np.flatnonzero((gains > 0) & (prices <= max(spare, 0))):
                value = gains[rung] / prices[rung] if prices[rung] > 0 else math.inf
                offers.append((value, prices[rung], key, int(rung)))
        if not offers:
            return chosen
        _, price, key, chosen_rung = max(offers, key=lambda offer: offer[0])
        chosen[key], spare = chosen_rung, spare - price
