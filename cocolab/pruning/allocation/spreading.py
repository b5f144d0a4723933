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
    cheapest_damage,
    coarsened,
    in_whole_pieces,
    ladder,
    nearest,
    share_kept,
    with_rungs,
)
from cocolab.pruning.allocation.sensitivity import damages
from cocolab.pruning.flow import follow
from cocolab.pruning.jobs import BLOCK_SHAPES, SLICE_AXES, Job, plan
from cocolab.pruning.layer_recipe import LayerRecipe
from cocolab.pruning.layers import Layer, find_layers
from cocolab.pruning.recipe import Recipe

Costs = Mapping[str, np.ndarray]  # by layer, for each rung


@dataclass(frozen=True)
class Options:
    """One layer's ways to be pruned."""

    layer: Layer
    work: int  # multiply-adds, when dense
    asked: float  # the share that the recipe itself keeps
    rungs: list[Level]
    damages: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        return np.array([rung.share for rung in self.rungs])


@dataclass(frozen=True)
class Survey:
    """The layers that a recipe reaches and does not name."""

    recipe: Recipe
    options: dict[str, Options]

    def at_share(self, share: float) -> Recipe:
        rungs = {name: nearest(each.rungs, share) for name, each in self.options.items()}
        return with_rungs(self.recipe, rungs)

    def within(self, costs: Costs, budget: float) -> Recipe:
        """The recipe of least damage whose costs add up to no more than the budget."""
        harm = {name: each.damages for name, each in self.options.items()}
        chosen = cheapest_damage({name: costs[name] for name in harm}, harm, budget)
        return with_rungs(self.recipe, {k: self.options[k].rungs[n] for k, n in chosen.items()})

    def for_the_same_flops(self) -> Recipe:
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
    """Of a plain model on the CPU. A layer whose damage cannot be measured is left out."""
    if not isinstance(scheme, str) or scheme == "residual":
        raise InputError("allocation='global' sets rates, which this scheme does not follow.")
    layers = find_layers(model)
    flow, rule = follow(model, layers, example), recipe.rule({})
    work, first = flow.work, flow.first
    own_scores = {k: scores[k.name] for k in layers if k.name in scores} if scores else {}

    def jobs_at(rungs: Mapping[str, Level]) -> list[Job]:
        return plan(layers, with_rungs(recipe, rungs), flow, scheme, own_scores, advise=False)

    jobs = plan(layers, with_rungs(recipe, {}), flow, scheme, own_scores)
    free = [job.layer for job in jobs if not any(map(job.layer.matches, recipe.layers))]
    ladders = {layer: ladder(layer, rule, is_first=layer in first) for layer in free}
    is_coarse = scheme in SLICE_AXES or scheme in BLOCK_SHAPES
    pieces = {layer: _pieces(layer, rule, scheme) for layer in free if is_coarse}
    ladders |= {layer: coarsened(ladders[layer], count) for layer, count in pieces.items()}
    ladders = {layer: rungs for layer, rungs in ladders.items() if work[layer] and rungs[1:]}
    options = {}
    for layer, harm in damages(model, ladders, jobs_at, data).items():
        asked = share_kept(layer, replace(rule, connectivity=1.0) if layer in first else rule)
        asked = in_whole_pieces(asked, pieces[layer]) if layer in pieces else asked
        options[layer.name] = Options(layer, work[layer], asked, ladders[layer], harm)
    return Survey(recipe, options)


def _pieces(layer: Layer, rule: LayerRecipe, scheme: str) -> float:
    """How many slices or blocks the scheme cuts the layer into."""
    if scheme in SLICE_AXES:
        return layer.shape[SLICE_AXES[scheme]]
    filters, channels = map(min, BLOCK_SHAPES[scheme](rule, layer), layer.shape)
    return layer.weight.numel() / (filters * channels)
