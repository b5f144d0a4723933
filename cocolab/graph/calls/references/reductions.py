"""Sums, extremes and norms over some axes."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.activations import log_softmax
from cocolab.graph.calls.references.dtypes import precise, widening
from cocolab.graph.calls.references.registry import Ints, ints, reference

Reducer = Callable[[Tensor, list[int]], Tensor]


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis)
    return x


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes) if largest else x.amin(axes)
    # torch has no extreme of nothing. For ONNX it is the value that any other would beat.
    low, high = -math.inf, math.inf
    if x.dtype == torch.bool:
        low, high = False, True
    elif not x.is_floating_point():
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return x.new_full(x.sum(axes).shape, low if largest else high)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": lambda x, axes: x.sum(axes),
    "ReduceMean": lambda x, axes: precise(x).mean(axes),
    "ReduceProd": _product,
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceL1": lambda x, axes: x.abs().sum(axes),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(precise(x), dim=axes),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes),
    "ReduceLogSum": lambda x, axes: precise(x).sum(axes).log(),
    "ReduceLogSumExp": lambda x, axes: precise(x).logsumexp(axes),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def computed(
        x: Tensor, keepdims: int, axes: Ints | None = None, noop_with_empty_axes: int = 0
    ) -> Tensor:
        every = range(x.dim())
        chosen = sorted({every[axis] for axis in ints(axes)})
        if not chosen and not noop_with_empty_axes:
            chosen = list(every)
        # Over no axis at all, the squares and logarithms are still taken.
        result = reducer(x, chosen) if chosen else reducer(x[None], [0])
        if keepdims:
            result = result.reshape([1 if axis in chosen else x.shape[axis] for axis in every])
        return result.to(x.dtype)

    return computed


def _position(finder: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def computed(x: Tensor, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - finder(x.flip(axis), axis, bool(keepdims))
        return finder(x, axis, bool(keepdims))

    return computed


def _running(accumulate: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def computed(x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
        dim = int(axis)
        x = x.flip(dim) if reverse else x
        if exclusive and x.numel():
            first = torch.full_like(x.narrow(dim, 0, 1), neutral)
            x = torch.cat([first, x.narrow(dim, 0, x.shape[dim] - 1)], dim)
        result = accumulate(x, dim, dtype=x.dtype)
        return result.flip(dim) if reverse else result

    return computed


@reference("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, axis: int) -> Tensor:
    return precise(x).logcumsumexp(axis).to(x.dtype)


for _name, _reducer in _REDUCERS.items():
    reference(_name)(widening(_reduction(_reducer)))
reference("ArgMax")(_position(torch.argmax))
reference("ArgMin")(_position(torch.argmin))
reference("CumSum")(widening(_running(torch.cumsum, 0)))
reference("CumProd")(widening(_running(torch.cumprod, 1)))


Reduction = Literal["none", "sum", "mean"]
_NO_CLASS = -100


@reference("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    reduction: Reduction,
    weight: Tensor | None = None,
    ignore_index: int = _NO_CLASS,
) -> Tensor:
    return F.nll_loss(x, target.long(), weight, ignore_index=ignore_index, reduction=reduction)


@reference("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    reduction: Reduction,
    weights: Tensor | None = None,
    ignore_index: int = _NO_CLASS,
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, 1)
    return negative_log_likelihood(logs, labels, reduction, weights, ignore_index), logs
