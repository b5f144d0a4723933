"""Random directions for the backward pass that tells how much a change harms the answers.

Back-propagate a random direction from the answers to a layer. That gradient's product with a
change of the layer's output, squared, is on average the damage that the change does: the
Gauss-Newton estimate. The damage is a squared error, which suits answers of any meaning, or for a
network that is known to be a classifier the divergence of its probabilities.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

# Softened, so that a sample on which the network is sure still shows which classes come next.
TEMPERATURE = 2.0

_importance = ContextVar[Callable[[Tensor], Tensor] | None]("importance", default=None)


@contextmanager
def weighed_by(importance: Callable[[Tensor], Tensor] | None) -> Iterator[None]:
    """Within it, each error in an answer is multiplied by its factor in `importance(answer)`."""
    token = _importance.set(importance)
    try:
        yield
    finally:
        _importance.reset(token)


def random_direction(answer: Tensor, generator: torch.Generator) -> Tensor:
    """A direction under which damage is half the squared error, relative to the answers' size."""
    size = answer.square().mean().sqrt().clamp(min=1e-12)
    direction = _signs(answer, generator) / size / answer.shape[1:].numel() ** 0.5
    return direction * importance(answer) if (importance := _importance.get()) else direction


def random_direction_of_logits(answer: Tensor, generator: torch.Generator) -> Tensor:
    """A direction under which damage is the divergence of each row's probabilities."""
    probabilities = (answer / TEMPERATURE).softmax(dim=1)
    spread = probabilities.sqrt() * _signs(answer, generator)
    return (spread - probabilities * spread.sum(dim=1, keepdim=True)) / TEMPERATURE


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator) * 2.0 - 1
