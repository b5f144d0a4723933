"""Takes in the user's own importance scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph.pytorch.modules import plain_copy
from cocolab.pruning.layers import Layer
from cocolab.support.options import suggest

Scores = Mapping[str, Any] | Callable[[nn.Module, Any], Mapping[str, Any]]


def read_scores(
    scores: Scores, model: nn.Module, data: Any, layers: Sequence[Layer]
) -> dict[Layer, Tensor]:
    """The scores by layer, each finite and shaped like its weight."""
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
        found[called[0]] = _checked(name, values, called[0].weight)
    return found


def _checked(name: str, values: Any, weight: Tensor) -> Tensor:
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
