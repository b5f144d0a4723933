"""Spreads a budget of FLOPs or of time over the layers, so that pruning does the least damage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.pruning.allocation.levels import (
    Level,
    coarsened,
    in_whole_pieces,
    least_damage,
    levels_of,
    nearest,
    share_kept,
    with_levels,
)
from cocolab.pruning.allocation.sensitivity import damages
from cocolab.pruning.analysis.flow import follow
from cocolab.pruning.jobs import BLOCK_SHAPES, SLICE_AXES, Job, plan
from cocolab.pruning.layer_recipe import LayerRecipe
from cocolab.pruning.layers import PrunableLayer, find_layers
from cocolab.pruning.recipe import Recipe

Costs = Mapping[str, np.ndarray]  # by layer, for each level


@dataclass(frozen=True)
class LayerLevels:
    """One layer's levels, and the damage of each."""

    layer: PrunableLayer
    work: int  # multiply-adds, when dense
    asked: float  # the share that the recipe itself keeps
    levels: list[Level]
    damages: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        return np.array([level.share for level in self.levels])


@dataclass(frozen=True)
class Survey:
    """The levels of the layers that a recipe reaches and does not name."""

    recipe: Recipe
    options: dict[str, LayerLevels]

    def at_share(self, share: float) -> Recipe:
        """The recipe that keeps about this share of every layer."""
        levels = {name: nearest(each.levels, share) for name, each in self.options.items()}
        return with_levels(self.recipe, levels)

    def within(self, costs: Costs, budget: float) -> Recipe:
        """The recipe of least damage whose costs add up to no more than the budget."""
        damage = {name: each.damages for name, each in self.options.items()}
        chosen = least_damage({name: costs[name] for name in damage}, damage, budget)
        return with_levels(self.recipe, {k: self.options[k].levels[n] for k, n in chosen.items()})

    def for_the_same_flops(self) -> Recipe:
        """The recipe of least damage that keeps as many FLOPs as the uniform one."""
        costs = {name: each.work * each.shares for name, each in self.options.items()}
        return self.within(costs, sum(each.work * each.asked for each in self.options.values()))


@torch.no_grad()
def survey(
    model: nn.Module,
    recipe: Recipe,
    data: Any,
    example: Any,
    scheme: object = "pattern",
    scores: Mapping[str, Tensor] | None = None,
) -> Survey:
    """Measures the damage at each level of each layer, for a plain model on the CPU.

    A layer whose damage cannot be measured is left out.
    """
    if not isinstance(scheme, str) or scheme == "residual":
        raise InputError("allocation='global' sets rates, which this scheme does not follow.")
    layers = find_layers(model)
    flow, layer_recipe = follow(model, layers, example), recipe.for_layer({})
    work, first = flow.work, flow.first
    own_scores = {k: scores[k.name] for k in layers if k.name in scores} if scores else {}

    def jobs_at(levels: Mapping[str, Level]) -> list[Job]:
        return plan(layers, with_levels(recipe, levels), flow, scheme, own_scores, advise=False)

    jobs = plan(layers, with_levels(recipe, {}), flow, scheme, own_scores)
    free = [job.layer for job in jobs if not any(map(job.layer.matches, recipe.layers))]
    by_layer = {layer: levels_of(layer, layer_recipe, is_first=layer in first) for layer in free}
    is_coarse = scheme in SLICE_AXES or scheme in BLOCK_SHAPES
    pieces = {layer: _pieces(layer, layer_recipe, scheme) for layer in free if is_coarse}
    by_layer |= {layer: coarsened(by_layer[layer], count) for layer, count in pieces.items()}
    by_layer = {layer: levels for layer, levels in by_layer.items() if work[layer] and levels[1:]}
    options = {}
    for layer, damage in damages(model, by_layer, jobs_at, data).items():
        own = replace(layer_recipe, connectivity=1.0) if layer in first else layer_recipe
        asked = share_kept(layer, own)
        asked = in_whole_pieces(asked, pieces[layer]) if layer in pieces else asked
        options[layer.name] = LayerLevels(layer, work[layer], asked, by_layer[layer], damage)
    return Survey(recipe, options)


def _pieces(layer: PrunableLayer, layer_recipe: LayerRecipe, scheme: str) -> float:
    """How many slices or blocks the scheme cuts the layer into."""
    if scheme in SLICE_AXES:
        return layer.shape[SLICE_AXES[scheme]]
    filters, channels = map(min, BLOCK_SHAPES[scheme](layer_recipe, layer), layer.shape)
    return layer.weight.numel() / (filters * channels)
