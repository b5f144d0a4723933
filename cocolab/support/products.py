"""Large matrix products by oneDNN, which on AMD's processors takes half the time of torch's `@`."""

from typing import Any

import torch
from torch import Tensor

from cocolab.support.torch_private import has_onednn_linear, onednn_linear

FEWEST_MULTIPLICATIONS = 2**22  # below this the call costs more than it saves
FEWEST_COLUMNS_TO_COPY = 128  # of the result, to repay the copy of a left factor that is strided


def product(left: Tensor, right: Tensor) -> Tensor:
    """Gives `left @ right` up to rounding, with its gradients.

    It is quickest where the rows of `left` and the columns of `right` are contiguous.
    """
    if not _suits_onednn(left, right):
        return left @ right
    if right.ndim == 2:
        return _Product.apply(left.flatten(0, -2), right).unflatten(0, left.shape[:-1])
    pairs = zip(left.expand(len(right), -1, -1), right, strict=True)
    parts = [_Product.apply(*pair) for pair in pairs]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if left.ndim < 2 or right.ndim < 2 or left.shape[-1] != right.shape[-2]:
        return False
    if right.ndim > 2 and (right.ndim > 3 or left.shape[:-2] not in ((), right.shape[:1])):
        return False
    numbers = left.numel() if right.ndim == 2 else left.shape[-2:].numel()
    return (
        right.numel() > 0
        and numbers * right.shape[-1] >= FEWEST_MULTIPLICATIONS
        and (left.is_contiguous() or right.shape[-1] >= FEWEST_COLUMNS_TO_COPY)
        and all(each.dtype == torch.float32 and each.is_cpu for each in (left, right))
        and has_onednn_linear()
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return onednn_linear(left, right.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (gradient,) = ctx.saved_tensors, gradients
        return (
            product(gradient, right.T) if ctx.needs_input_grad[0] else None,
            product(left.T, gradient) if ctx.needs_input_grad[1] else None,
        )
