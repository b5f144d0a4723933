"""The optimisers that training knows by name, and the schedule of any one's rate."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from cocolab.pruning.muon import Muon

RELATIVE_RATE, VECTOR_RATE = 0.07, 3e-3
WARM_UP = 0.03  # of the steps


def usual_optimiser(parameters: Sequence[Tensor]) -> Optimizer:
    """Adam, with each weight's rate in proportion to its size, so that one rate suits them all."""

    def rate(weight: Tensor) -> float:
        size = float(weight.detach().square().mean().sqrt())
        return RELATIVE_RATE * size if weight.ndim > 1 else VECTOR_RATE

    groups = [{"params": [weight], "lr": rate(weight)} for weight in parameters]
    return torch.optim.Adam(groups, betas=(0.9, 0.99))


OPTIMISERS: dict[str, Callable[[list[Tensor]], Optimizer]] = {"adam": usual_optimiser, "muon": Muon}


def rate_share(step: int, pruning_step: int, steps: int) -> float:
    """The share of the optimiser's rate at a step: a warm-up, 1 during ADMM, then a line to 0."""
    falling = (steps - step) / max(1, steps - pruning_step)
    return min(1, (step + 1) / (WARM_UP * steps), falling)
