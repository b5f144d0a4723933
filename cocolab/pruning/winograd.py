"""Moves 3x3 layers into the Winograd domain, where `scheme="winograd"` puts its zeros."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph.winograd import WinogradConv2d
from cocolab.pruning.analysis.flow import Flow
from cocolab.pruning.jobs import WINOGRAD, layer_recipe_of, plan
from cocolab.pruning.layers import PrunableLayer
from cocolab.pruning.recipe import Recipe
from cocolab.support.torch_private import pytree

# A smaller picture has too few squares of 4x4 to fill the lanes of a vector, or to repay reading
# 36 weights for each pair of channels.
LEAST_SIDE_FOR_4X4 = 24


def convert_layers(
    model: nn.Module, layers: Sequence[PrunableLayer], recipe: Recipe, flow: Flow, *, is_real: bool
) -> bool:
    """Converts, in place, each layer that the recipe reaches and that has a Winograd form.

    The network answers as before. `is_real` says that the flow is of the user's own input, so
    that its pictures' sizes can be trusted. Returns whether any layer was converted.
    """
    reached = [job.layer for job in plan(layers, recipe, flow, WINOGRAD, {}, advise=False)]
    owners = {layer: owner for layer in reached if (owner := _sole_owner(model, layer))}
    sides, uses = _picture_sides(model, owners, flow), Counter(use.layer for use in flow.uses)
    squares = {}
    for layer in owners:
        if flow.arguments is not None and len(sides[layer]) != uses[layer]:
            continue  # another module multiplies by its weight, and expects taps
        if square := layer_recipe_of(recipe, layer).square_side:
            squares[layer] = square
        elif not is_real:
            raise InputError(
                "scheme='winograd' chooses each layer's square by the size of its pictures. Give "
                "data= or example=, or choose yourself with Recipe(square='4x4') or '2x2'."
            )
        elif sides[layer]:
            squares[layer] = 4 if max(sides[layer]) >= LEAST_SIDE_FOR_4X4 else 2
    for layer, square in squares.items():
        WinogradConv2d.convert(owners[layer], square)
    return bool(squares)


def _sole_owner(model: nn.Module, layer: PrunableLayer) -> nn.Module | None:
    """The convolution to convert, if it suits and no other module is tied to its weight."""
    holders = [m for m in model.modules() if any(p is layer.weight for p in m.parameters(False))]
    return holders[0] if len(holders) == 1 and WinogradConv2d.suits(holders[0]) else None


def _picture_sides(
    model: nn.Module, owners: dict[PrunableLayer, nn.Module], flow: Flow
) -> dict[PrunableLayer, list[int]]:
    """The shorter side of each layer's output, for each time that its module is called."""
    sides = defaultdict[PrunableLayer, list[int]](list)

    def note(layer: PrunableLayer, module: nn.Module, args: Any, output: Tensor) -> None:
        sides[layer].append(min(output.shape[-2:]))

    if flow.arguments is not None:
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, flow.arguments)
        with ExitStack() as hooks:
            for layer, owner in owners.items():
                hooks.enter_context(owner.register_forward_hook(partial(note, layer), prepend=True))
            model(*args, **kwargs)
    return sides
