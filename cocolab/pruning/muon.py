"""Muon (Jordan et al., 2024), which learns more than Adam in a short run.

torch's own takes matrices only: no filters, and no biases.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

MOMENTUM, SQUARES_MOMENTUM = 0.8, 0.99
VECTOR_SHARE = 0.2  # of the rate


class Muon(Optimizer):
    """Turns each matrix or bank of filters by about `lr` radians a step, and keeps its norm.

    So one rate suits every layer, and does not fade as weights grow. Other parameters, and
    matrices that start as zeros, move as under Adam.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float = 0.02) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad.to_dense(), group["lr"])
        return loss

    def _move(self, weight: Tensor, gradient: Tensor, rate: float) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
            if weight.ndim > 1 and weight.any():
                state["norm"] = weight.norm()
            else:
                state["squares"] = gradient.square()
        ahead = gradient.lerp(state["velocity"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
        if "norm" in state:
            rank = min(weight.flatten(1).shape)
            weight.sub_(orthogonalised(ahead) * (rate * state["norm"] / rank**0.5))
            weight.mul_(state["norm"] / weight.norm())
        else:
            size = state["squares"].lerp_(gradient.square(), 1 - SQUARES_MOMENTUM).sqrt()
            weight.addcdiv_(ahead, size + 1e-8, value=-rate * VECTOR_SHARE)


def orthogonalised(step: Tensor) -> Tensor:
    """Brings the step's singular values near 1, by a Newton-Schulz iteration."""
    matrix = step.flatten(1) / (step.norm() + 1e-7)
    is_tall = matrix.shape[0] > matrix.shape[1]  # then the other Gram matrix is the smaller
    matrix = matrix.T if is_tall else matrix
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return (matrix.T if is_tall else matrix).reshape(step.shape)
