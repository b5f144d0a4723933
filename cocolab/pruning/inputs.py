"""Helpers for a batch of inputs: one tensor, or a dict of tensors that are passed as keywords."""

import statistics
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cocolab.batches import batches

Inputs = Tensor | dict[str, Tensor]

CANDIDATES = 8  # samples from which an example is chosen

# As `transformers` names them. A model that is given labels returns its own loss.
MASK, LABELS = "attention_mask", "labels"


def run(model: nn.Module, inputs: Inputs) -> Any:
    """Runs the network on copies of the inputs, since it may begin with a step in place."""
    copies = each(Tensor.clone, inputs)
    return model(**copies) if isinstance(copies, dict) else model(copies)


def each(change: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """Applies `change` to each tensor of the inputs."""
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
    """A mask by sample and time that is False at padding, or None if nothing is padded."""
    mask = inputs.get(MASK) if isinstance(inputs, dict) else None
    return None if mask is None or mask.ndim != 2 or mask.all() else mask != 0


def example_from(data: Any) -> Inputs:
    """A sample of a middling size as a batch of one, on the CPU and without labels."""
    some = [unlabelled(batch.inputs) for batch in batches(data, 1, limit=CANDIDATES, named=True)]
    sizes = [tensors_in(inputs)[0].numel() for inputs in some]
    return each(Tensor.cpu, some[sizes.index(statistics.median_low(sizes))])
