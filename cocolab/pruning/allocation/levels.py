"""The ways to prune one layer, from not at all to very far, and the best choice among them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cocolab.pruning.layer_recipe import LayerRecipe
from cocolab.pruning.layers import Kind, PrunableLayer
from cocolab.pruning.recipe import Recipe

Key = TypeVar("Key")

LEVELS_AN_OCTAVE = 6
USUAL_TOP_RATE = 16
FEWEST_FOR_WORDS = 32  # channels


class Level(NamedTuple):
    """One way to prune a layer."""

    share: float  # of the weights, that it keeps
    changes: dict[str, Any] | None  # the layer's entry in `Recipe.layers`


DENSE = Level(1.0, None)


def levels_of(layer: PrunableLayer, layer_recipe: LayerRecipe, *, is_first: bool) -> list[Level]:
    """Lists a layer's levels, in the recipe's shapes, from dense to its rate or beyond."""
    filters, channels = layer.shape[:2]
    if layer.kind is Kind.PLACES:
        layer_recipe = replace(layer_recipe, connectivity=1.0) if is_first else layer_recipe
        asked = 1 / share_kept(layer, layer_recipe)
        rates = sorted({1.0, asked}) if is_first else _rates(asked, min(filters, channels))
        connectivity = 9 / layer.multiplications
        return [Level(1 / r, {"patterns": None, "connectivity": connectivity * r}) for r in rates]
    if layer.kind is not Kind.KERNELS:
        room = min(filters / layer_recipe.block_shape[0], channels / layer_recipe.block_shape[1])
        return [
            DENSE,
            *(Level(1 / r, {"pointwise": r}) for r in _rates(layer_recipe.pointwise, room)[1:]),
        ]
    entries = range(8, layer_recipe.entries, -1) if isinstance(layer_recipe.patterns, int) else ()
    changes: list[dict[str, Any]] = [{"entries": n, "connectivity": 1.0} for n in entries]
    rates = [1.0] if is_first else _rates(layer_recipe.connectivity, min(filters, channels))
    changes += [{"connectivity": rate} for rate in rates]
    levels = [
        Level(share_kept(layer, replace(layer_recipe, **change)), change) for change in changes
    ]
    return [DENSE, *(level for level in levels if level.share < 1)]


def in_whole_pieces(share: float, pieces: float) -> float:
    """Rounds a share for a layer that can only keep or lose each of so many filters or blocks."""
    return min(1.0, round(share * pieces) / pieces)


def coarsened(levels: Sequence[Level], pieces: float) -> list[Level]:
    """The levels that differ in whole pieces and keep one at least, with their true shares."""
    found: dict[float, Level] = {}
    for level in levels:
        share = in_whole_pieces(level.share, pieces) if level.changes else 1.0
        if level.share * pieces > 0.51:  # clear of a half, which may be rounded either way
            found.setdefault(share, level._replace(share=share))
    return list(found.values())


def in_whole_words(layer: PrunableLayer, least: float) -> list[Level]:
    """The levels that keep channels in multiples of 4 to 32, as the kernels work on so many."""
    channels = layer.shape[1]
    step = 4 if channels < 64 else 8 if channels < 128 else 16 if channels < 512 else 32
    halves = np.arange(1, 2 * LEVELS_AN_OCTAVE * math.log2(1 / least) + 1) / 2
    counts = {step * max(1, round(channels / step / 2 ** (n / LEVELS_AN_OCTAVE))) for n in halves}
    fields: dict[str, Any] = {"patterns": None} if layer.kind is Kind.KERNELS else {}
    rate = "connectivity" if fields else "pointwise"
    kept = sorted((count for count in counts if count < channels), reverse=True)
    return [DENSE, *(Level(n / channels, fields | {rate: channels / n}) for n in kept)]


def share_kept(layer: PrunableLayer, layer_recipe: LayerRecipe) -> float:
    if layer.kind not in (Kind.KERNELS, Kind.PLACES):
        return 1 / layer_recipe.pointwise
    return min(1.0, layer_recipe.multiplications / layer.multiplications)


def _rates(asked: float, room: float) -> list[float]:
    """Lists the rates to offer, rising from 1.

    Past half of its `room`, a layer would leave many filters with nothing to read.
    """
    top = max(asked, min(room / 2, max(USUAL_TOP_RATE, 4 * asked)))
    steps = range(math.ceil(LEVELS_AN_OCTAVE * math.log2(top)))
    return sorted({asked, top, *(round(2 ** (step / LEVELS_AN_OCTAVE), 2) for step in steps)})


def nearest(levels: Sequence[Level], share: float) -> Level:
    return min(levels, key=lambda level: abs(math.log(level.share / share)))


def with_levels(recipe: Recipe, chosen: Mapping[str, Level]) -> Recipe:
    """Makes a uniform recipe that spells out each layer's level."""
    named = {name: level.changes for name, level in chosen.items()}
    return replace(recipe, allocation="uniform", layers={**recipe.layers, **named})


def least_damage(
    costs: Mapping[Key, np.ndarray], damages: Mapping[Key, np.ndarray], budget: float
) -> dict[Key, int]:
    """Chooses each layer's level greedily: from the cheapest, by most damage saved for the cost.

    If even the cheapest levels pass the budget, they are the answer.
    """
    chosen = {key: int(np.argmin(costs[key])) for key in costs}
    spare = budget - sum(costs[key][level] for key, level in chosen.items())
    while True:
        offers = []
        for key, now in chosen.items():
            prices, gains = costs[key] - costs[key][now], damages[key][now] - damages[key]
            levels = np.flatnonzero((gains > 0) & (prices <= max(spare, 0)))
            if len(levels):
                with np.errstate(divide="ignore"):
                    values = gains[levels] / prices[levels].clip(min=0)
                best = int(levels[values.argmax()])
                offers.append((values.max(), prices[best], key, best))
        if not offers:
            return chosen
        _, price, key, chosen_level = max(offers, key=lambda offer: offer[0])
        chosen[key], spare = chosen_level, spare - price
