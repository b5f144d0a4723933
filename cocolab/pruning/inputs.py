"""A batch of inputs is one tensor, or a dict of tensors that the network takes as keywords."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cocolab.batches import first_sample

Inputs = Tensor | dict[str, Tensor]

# As `transformers` names them. A model that is given labels returns its own loss.
MASK, LABELS = "attention_mask", "labels"


def run(model: nn.Module, inputs: Inputs) -> Any:
    """On copies, because a network may begin with a step in place."""
    copies = each(Tensor.clone, inputs)
    return model(**copies) if isinstance(copies, dict) else model(copies)


def each(change: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    if isinstance(inputs, dict):
        return {name: change(tensor) for name, tensor in inputs.items()}
    return change(inputs)


def tensors_in(inputs: Inputs) -> list[Tensor]:
    return list(inputs.values()) if isinstance(inputs, dict) else [inputs]


def count_samples(inputs: Inputs) -> int:
    return len(tensors_in(inputs)[0])


def unlabelled(inputs: Inputs) -> Inputs:
    return {k: v for k, v in inputs.items() if k != LABELS} if isinstance(inputs, dict) else inputs


def real_tokens(inputs: Inputs) -> Tensor | None:
    """By sample and time, False at padding. None if nothing is padded."""
    mask = inputs.get(MASK) if isinstance(inputs, dict) else None
    return None if mask is None or mask.ndim != 2 or mask.all() else mask != 0


def example_from(data: Any) -> Inputs:
    """A batch of one sample, on the CPU."""
    return unlabelled(first_sample(data, named=True).inputs)
