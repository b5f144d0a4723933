"""The start of every method: checks what the user gave, copies the network and plans its jobs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph.pytorch.modules import plain_copy
from cocolab.pruning.allocation.ladders import Ladders
from cocolab.pruning.allocation.spreading import for_the_same_flops
from cocolab.pruning.analysis.effect import unaffected_layers
from cocolab.pruning.analysis.flow import follow
from cocolab.pruning.jobs import Job, check_names, check_scheme, plan
from cocolab.pruning.layers import PrunableLayer, find_layers
from cocolab.pruning.recipe import Recipe, require_recipe
from cocolab.pruning.schemes import Scheme
from cocolab.pruning.winograd import convert_layers
from cocolab.support.options import suggest

Scores = Mapping[str, Any] | Callable[[nn.Module, Any], Mapping[str, Any]]


class Planner:
    """Copies and checks a network, and makes a recipe's jobs for the copy.

    Its `model` is the plain copy, on the CPU, and its `device` is where the original is. Under the
    winograd scheme the copy's layers are converted already, and answer as they did.
    """

    def __init__(
        self, model: nn.Module, recipe: Recipe, scheme: str | Scheme | None, example: Any
    ) -> None:
        require_recipe(recipe)
        self.recipe, self.example = recipe, example
        self.scheme = "pattern" if scheme is None else scheme
        check_scheme(self.scheme)
        self._original = model
        self._start_from(recipe)

    def _start_from(self, recipe: Recipe) -> None:
        """Makes the copy, with the layers converted that this recipe needs."""
        original, example = self._original, self.example
        self.model = plain_copy(original).eval()
        layers = find_layers(self.model)
        check_weights(layers)
        check_names(recipe, layers)
        self.device = layers[0].weight.device
        self.layers = find_layers(self.model.cpu())
        self.flow = follow(self.model, self.layers, example)
        self.converted, self._spared = convert_layers(
            self.model, self.layers, recipe, self.scheme, self.flow, is_real=example is not None
        )
        if self.converted:
            self.layers = find_layers(self.model)
            self.flow = follow(self.model, self.layers, example)
        self._unaffected = unaffected_layers(self.model, self.layers, original, self.flow.arguments)

    def jobs(self, scores: Mapping[PrunableLayer, Tensor], data: Any) -> list[Job]:
        """Makes a job for each layer to prune, at the recipe's rates or at globally spread ones.

        A global allocation measures damage on `data`, or judges by the weights without it. If it
        then wants fewer layers converted, `model` becomes a new copy.
        """
        is_uniform = self.recipe.allocation != "global"
        by_name = {layer.name: values for layer, values in scores.items()}
        jobs = self.plan(self.recipe, by_name, advise=True)
        if names := [job.layer.name for job in jobs if job.layer in self._unaffected]:
            raise InputError(
                f"Zeros in {', '.join(map(repr, names))} would save nothing: the network computes "
                "with other values than the stored weights, as when it standardises them. Store "
                "the values that it computes with in plain layers, or leave these dense, as in "
                f"layers={{{names[0]!r}: None}}."
            )
        if is_uniform:
            return jobs
        spread = for_the_same_flops(self.ladders(self.recipe, self.scheme, by_name), data)
        if self.converted:
            self._start_from(spread)
        return self.plan(spread, by_name, advise=False)  # what it leaves dense is no oversight

    def ladders(self, recipe: Recipe, scheme: object, scores: Mapping[str, Tensor]) -> Ladders:
        """The levels of the copy's layers, in a recipe's shapes and under a scheme."""
        own = {layer: scores[layer.name] for layer in self.layers if layer.name in scores}
        return Ladders(self.model, self.layers, self.flow, recipe, scheme, own)

    def plan(self, recipe: Recipe, scores: Mapping[str, Tensor], *, advise: bool) -> list[Job]:
        """Makes the jobs of a uniform recipe that converts the same layers as the planner's."""
        pruned = [layer for layer in self.layers if layer.name not in self._spared]
        own = {layer: scores[layer.name] for layer in pruned if layer.name in scores}
        jobs = plan(self.layers, recipe, self.flow, self.scheme, own, advise=advise)
        return [job for job in jobs if job.layer in pruned]


def check_weights(layers: Sequence[PrunableLayer]) -> None:
    """Refuses a network whose weights are absent, computed as it runs, or not finite."""
    if not layers:
        raise InputError("The network has no convolution, linear, attention or recurrent layer.")
    for layer in layers:
        weight, where = layer.weight, f"Layer {layer.name!r}"
        if not isinstance(weight, torch.Tensor) or nn.parameter.is_lazy(weight) or weight.is_meta:
            raise InputError(f"{where} has no weights yet. Load them, or run the network once.")
        if not weight.is_leaf or not isinstance(weight, nn.Parameter):
            raise InputError(
                f"{where} computes its weight each time it runs, which would undo the pruning. "
                "Make it an ordinary parameter first."
            )
        if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
            raise InputError(f"{where} has NaN or infinite weights. Check the checkpoint.")


def read_scores(
    scores: Scores, model: nn.Module, data: Any, layers: Sequence[PrunableLayer]
) -> dict[PrunableLayer, Tensor]:
    """Reads the user's importance scores by layer, each finite and shaped like its weight."""
    if callable(scores):
        # The function may take gradients or change the network, so it gets its own.
        with torch.enable_grad():
            scores = scores(plain_copy(model), data)
    if not isinstance(scores, Mapping):
        raise InputError(
            "scores must be a dict of tensors by layer name, or f(model, data) that returns one, "
            f"not {type(scores).__name__}."
        )
    found = {}
    for name, values in scores.items():
        called = [layer for layer in layers if layer.is_called(name)]
        if not called:
            hint = suggest(name, [layer.name for layer in layers])
            raise InputError(f"scores has {name!r}, which is no layer with weights. {hint}")
        if len(called) > 1:
            keys = ", ".join(layer.name for layer in called)
            raise InputError(f"scores has {name!r}, which has several weights. Name each: {keys}.")
        found[called[0]] = _checked_scores(name, values, called[0].weight)
    return found


def _checked_scores(name: str, values: Any, weight: Tensor) -> Tensor:
    try:
        scores = torch.as_tensor(values).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        kind = type(values).__name__
        raise InputError(f"The scores of layer {name!r} must be a tensor, not {kind}.") from None
    if scores.shape != weight.shape:
        raise InputError(
            f"The scores of layer {name!r} are shaped {list(scores.shape)}. "
            f"Give one for each weight: {list(weight.shape)}."
        )
    if not scores.isfinite().all():
        raise InputError(f"The scores of layer {name!r} hold NaN or infinity. Make them finite.")
    return scores
