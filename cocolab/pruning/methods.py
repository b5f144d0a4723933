"""`prune`: checks what it is given, plans the work, and hands it to a method."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import torch
from torch import nn

from cocolab.batches import batches
from cocolab.errors import InputError
from cocolab.graph.modules import plain_copy, require_eval
from cocolab.options import refuse_unknown
from cocolab.pruning.calibration import Calibration, calibrate
from cocolab.pruning.flow import follow
from cocolab.pruning.jobs import check_names, check_scheme, plan
from cocolab.pruning.layers import Layer, find_layers
from cocolab.pruning.magnitude import by_magnitude
from cocolab.pruning.recipe import Recipe
from cocolab.pruning.samples import MOST_SAMPLES
from cocolab.pruning.schemes import Scheme
from cocolab.pruning.scores import Scores, read_scores

METHODS = ("magnitude", "calibrate")
PLANNED_METHODS = ("admm", "data-free")


def prune(
    model: nn.Module,
    recipe: Recipe,
    *,
    data: Any = None,
    method: str | None = None,
    scheme: str | Scheme | None = None,
    scores: Scores | None = None,
    example: Any = None,
    **settings: Any,
) -> nn.Module:
    """A copy of `model` with zeros in its weights, under the same `state_dict` keys.

    Args:
        model: A network in eval mode. It is left as it is.
        recipe: What to prune, and how far.
        data: Inputs like those that the network will see. Labels are not used.
        method: "magnitude" (the default without data) or "calibrate" (the default with it).
        scheme: "pattern" (the default), "block", "column" or "unstructured"; or your own
            `f(weight, scores) -> mask`.
        scores: Importances by layer name, or `f(model, data)` that returns them.
        example: An input, which shows the first layer and the head when there is no data.
        **settings: For "calibrate": `samples`, `rounds` and `memory`.
    """
    require_eval(model)
    if not isinstance(recipe, Recipe):
        raise InputError(f"recipe must be a cocolab.Recipe, not {type(recipe).__name__}.")
    calibration = _calibration(method, data, settings)
    scheme = "pattern" if scheme is None else scheme
    check_scheme(scheme)

    # A DataLoader draws from the global generator, and so may the user's own functions.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        pruned = plain_copy(model)
        layers = find_layers(pruned)
        _check_weights(layers)
        check_names(recipe, layers)
        device = layers[0].weight.device
        if device.type != "cpu":
            layers = find_layers(pruned.cpu())

        if isinstance(data, Iterator):  # it can be read only once
            data = list(islice(data, settings.get("samples") or MOST_SAMPLES))
        if calibration or (example is None and data is not None):
            example = next(batches(data, 1, limit=1)).inputs.cpu()
        flow = follow(pruned, layers, example)
        importance = {} if scores is None else read_scores(scores, pruned, data, layers)
        jobs = plan(layers, recipe, flow, scheme, importance)
        if calibration:
            calibrate(pruned, jobs, data, example, calibration)
        else:
            by_magnitude(jobs)
        return pruned.to(device)


def _calibration(method: str | None, data: Any, settings: dict[str, Any]) -> Calibration | None:
    """The settings of the calibration, or None if the method is magnitude."""
    if method is None:
        method = "magnitude" if data is None else "calibrate"
    if method in PLANNED_METHODS:
        raise InputError(f"method={method!r} is not available yet. Use {' or '.join(METHODS)}.")
    refuse_unknown([method], METHODS, "method")
    if method == "magnitude":
        if settings:
            raise InputError(
                f"Unknown setting {next(iter(settings))!r}: method 'magnitude' has none."
            )
        return None
    if data is None:
        raise InputError("method='calibrate' needs data=, some inputs with or without labels.")
    refuse_unknown(settings, [each.name for each in fields(Calibration)], "setting")
    return Calibration(**settings)


def _check_weights(layers: Sequence[Layer]) -> None:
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
