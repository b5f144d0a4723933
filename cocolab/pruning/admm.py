"""`Admm`: the extended ADMM for a training loop of the user's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cocolab.graph.modules import plain_copy, require_module
from cocolab.pruning.allocation import survey
from cocolab.pruning.constraints import RHO, ROUNDS, Constraints
from cocolab.pruning.flow import follow
from cocolab.pruning.jobs import check_names, check_scheme, plan
from cocolab.pruning.layers import find_layers
from cocolab.pruning.methods import check_weights
from cocolab.pruning.recipe import Recipe, require_recipe
from cocolab.pruning.schemes import Scheme


class Admm(Constraints):
    """Add `penalty()` to the loss, `update()` now and then, and `finish()` to prune in place.

    Args:
        model: The network that is being trained, already on its device. Wrap it in
            DistributedDataParallel first: then all processes have the same weights, and choose
            the same masks with no messages.
        recipe, example, scheme: As for `cocolab.prune`.
        rho: The penalty's first and last strength.
        rounds: How many calls of `update` are planned. rho rises over them, and then stays.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        *,
        example: Any = None,
        scheme: str | Scheme | None = None,
        rho: tuple[float, float] = RHO,
        rounds: int = ROUNDS,
    ) -> None:
        require_module(model)
        require_recipe(recipe)
        scheme = "pattern" if scheme is None else scheme
        check_scheme(scheme)
        model = _unwrapped(model)
        check_weights(find_layers(model))
        # Planning runs the network, which must not move its statistics or the user's generator.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            twin = plain_copy(model).cpu().eval()
            layers = find_layers(twin)
            check_names(recipe, layers)
            example = pytree.tree_map_only(Tensor, Tensor.cpu, example)
            if recipe.allocation == "global":
                recipe = survey(twin, recipe, None, example, scheme).for_the_same_flops()
            jobs = plan(layers, recipe, follow(twin, layers, example), scheme, {})
        super().__init__(model, jobs, rho, rounds)


def _unwrapped(model: nn.Module) -> nn.Module:
    """The network inside torch's wrappers, whose layers have the names that a recipe uses."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else _unwrapped(compiled)
