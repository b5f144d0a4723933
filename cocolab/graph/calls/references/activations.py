"""Activation functions that take attributes, and the softmax family."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.dtypes import precise
from cocolab.graph.calls.references.registry import reference
from cocolab.graph.calls.references.shapes import flatten


@reference("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


@reference("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@reference("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float) -> Tensor:
    return torch.where(x > alpha, x, 0)


@reference("Elu")
def elu(x: Tensor, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@reference("Celu")
def celu(x: Tensor, alpha: float) -> Tensor:
    return F.celu(x, alpha)


@reference("Selu")
def selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return gamma * F.elu(x, alpha)


@reference("Gelu")
def gelu(x: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
    return F.gelu(x, approximate=approximate)


@reference("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@reference("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@reference("Swish")
def swish(x: Tensor, alpha: float) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@reference("SwiGLU")
def swi_glu(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return swish(a, alpha) * b


@reference("GeGLU")
def ge_glu(a: Tensor, b: Tensor, approximate: Literal["none", "tanh"]) -> Tensor:
    return (gelu(precise(a), approximate) * b).to(a.dtype)


@reference("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@reference("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)  # from there on it equals x, even in float64


@reference("Softsign")
def softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


@reference("Shrink")
def shrink(x: Tensor, bias: float, lambd: float) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    if not x.numel():
        return x
    # torch's own rounds a near certainty to 0. Keeping the largest term's 1 apart does not.
    largest, place = precise(x).detach().max(axis, keepdim=True)
    shifted = x - largest
    terms = shifted.exp().scatter(axis, place, shifted.gather(axis, place).expm1())
    return (shifted - terms.sum(axis, keepdim=True).log1p()).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _over_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def computed(x: Tensor, axis: int, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, axis)
        # Until then it spanned all the dimensions from `axis` on.
        return function(flatten(x, axis), 1).reshape(x.shape)

    return computed


reference("Softmax")(_over_axis(torch.softmax))
reference("LogSoftmax")(_over_axis(log_softmax))
reference("Hardmax")(_over_axis(_hardmax))
