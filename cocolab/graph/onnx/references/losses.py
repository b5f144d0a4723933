"""The two losses that ONNX defines."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.onnx.references.activations import log_softmax
from cocolab.graph.onnx.references.registry import reference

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
