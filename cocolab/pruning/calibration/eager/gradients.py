"""Takes gradients at the weights of a network that is run eagerly, along random directions.

A weight's gradient is that of its filter's output times its input, summed over the positions.
So it also tells of the gates inside a recurrent layer, whose outputs torch does not show.
"""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.pruning.calibration.directions import (
    random_direction,
    random_direction_of_logits,
)
from cocolab.pruning.inputs import Inputs, count_samples, each, real_tokens, run
from cocolab.pruning.layers import PrunableLayer
from cocolab.support.outputs import leaves_of_output
from cocolab.support.progress import checkpoint

MOST_SAMPLES, BACKWARD_PASSES = 64, 8


def weight_gradients(
    model: nn.Module, keys: Sequence[str], batches: Sequence[Inputs]
) -> Iterator[dict[str, Tensor]]:
    """Yields each batch's gradients by key. Raises RuntimeError where torch has none."""
    generator = torch.Generator().manual_seed(0)
    weights = [model.get_parameter(key).requires_grad_() for key in keys]
    for batch in batches:
        checkpoint()
        with torch.enable_grad():
            try:
                outputs = run(model, batch)
            except (IndexError, TypeError, ValueError) as error:
                raise InputError(f"The network cannot run on some samples: {error}") from error
            answers, direction = _answers(outputs, real_tokens(batch)), random_direction
            if _has_token_logits(outputs):
                answers, direction = [x.flatten(0, 1) for x in answers], random_direction_of_logits
            directions = [direction(answer.detach(), generator) for answer in answers]
            found = torch.autograd.grad(answers, weights, directions, materialize_grads=True)
        yield dict(zip(keys, found, strict=True))


def few_samples(batches: Sequence[Inputs], share: int = 8) -> list[Inputs]:
    """Picks about one sample in `share`, in small batches, as a language model's logits are big."""
    wanted = min(MOST_SAMPLES, sum(map(count_samples, batches)) // share)
    size = max(1, wanted // BACKWARD_PASSES)
    places = [(x, start) for x in batches for start in range(0, count_samples(x), size)]
    chosen = places[:: max(1, len(places) // BACKWARD_PASSES)][:BACKWARD_PASSES]
    return [each(itemgetter(slice(start, start + size)), batch) for batch, start in chosen]


def influence_by_layer(
    model: nn.Module, layers: Sequence[PrunableLayer], batches: Sequence[Inputs]
) -> dict[PrunableLayer, Tensor]:
    """The damage done by noise of one size in each filter's output, relative to the layer's."""
    totals = {layer: torch.zeros(layer.shape[0]) for layer in layers}
    for found in weight_gradients(model, [layer.keys[0] for layer in layers], few_samples(batches)):
        for layer, total in totals.items():
            squares = layer.reoriented(found[layer.keys[0]]).flatten(1).square()
            # Each column has one vote, or a few large inputs would decide.
            total += (squares / squares.mean(dim=0)).nan_to_num_(0, 0).sum(dim=1)
    return {layer: total / total.mean() for layer, total in totals.items() if total.any()}


def _has_token_logits(outputs: object) -> bool:
    """Whether there are logits for each token, as a language model has.

    With one row for a sample, `logits` may also be a regression's.
    """
    logits = getattr(outputs, "logits", None)
    return isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[2] > 1


def _answers(outputs: object, real: Tensor | None) -> list[Tensor]:
    """The outputs that have a gradient, without their padding."""
    logits = getattr(outputs, "logits", None)
    leaves = leaves_of_output(outputs if logits is None else logits)
    answers = [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]
    if real is not None:
        answers = [
            x[real][None] if x.ndim > 2 and x.shape[:2] == real.shape else x for x in answers
        ]
    return answers
