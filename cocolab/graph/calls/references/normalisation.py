"""Normalisation by batch, instance, group, layer and norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.dtypes import dtype_of, precise
from cocolab.graph.calls.references.registry import along, reference, unsupported
from cocolab.graph.calls.references.shapes import padded


@reference("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    epsilon: float,
    momentum: float,
    outputs: int,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    input_mean: Tensor | None = None,
    input_var: Tensor | None = None,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor | tuple[Tensor, ...]:
    mean, var = (input_mean, input_var) if mean is None else (mean, var)  # renamed in opset 14
    assert mean is not None and var is not None
    if training_mode:
        seen_var, seen_mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        y = normalised(x, seen_mean, seen_var, scale, b, epsilon)
        return y, seen_mean.to(mean).lerp(mean, momentum), seen_var.to(var).lerp(var, momentum)
    if outputs > 1:
        raise unsupported("BatchNormalization", "the training outputs of opsets before 14")
    if spatial and x.dim() > 1:
        return normalised(x, mean, var, scale, b, epsilon)
    # Each element of a sample has statistics of its own.
    mean, var, scale, b = (tensor.reshape(-1) for tensor in (mean, var, scale, b))
    return normalised(x.reshape(len(x), -1), mean, var, scale, b, epsilon).reshape(x.shape)


def normalised(
    x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    mean, var, scale, bias = (tensor.to(x.dtype) for tensor in (mean, var, scale, bias))
    if not (mean.requires_grad or var.requires_grad):  # torch has no gradient for those two
        return torch.batch_norm(x, scale, bias, mean, var, False, 0.0, epsilon, False)
    factor = scale * torch.rsqrt(var + epsilon)
    return (x - along(mean, 1, x.dim())) * along(factor, 1, x.dim()) + along(bias, 1, x.dim())


@reference("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, b: Tensor, epsilon: float) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, b, epsilon)


@reference("GroupNormalization", ignores=("stash_type",))
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float
) -> Tensor:
    each = x.shape[1] // len(scale)  # before opset 21, a group's channels shared their scale
    scale, bias = scale.repeat_interleave(each), bias.repeat_interleave(each)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@reference("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    axis: int,
    epsilon: float,
    stash_type: int,
    b: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sides = x.shape[axis:]
    if scale.shape == sides and (b is None or b.shape == sides):
        y, mean, inverse_deviation = torch.native_layer_norm(x, sides, scale, b, epsilon)
    else:
        y, mean, inverse_deviation = torch.native_layer_norm(x, sides, None, None, epsilon)
        y = y * scale if b is None else y * scale + b
    stashed = dtype_of(stash_type, "stash_type")
    return y, mean.to(stashed), inverse_deviation.to(stashed)


@reference("RMSNormalization", ignores=("stash_type",))
def rms_normalization(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon).to(scale.dtype) * scale


@reference("LpNormalization")
def lp_normalization(x: Tensor, axis: int, p: int) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@reference("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    deviation, mean = torch.std_mean(precise(x), axes or None, correction=0, keepdim=True)
    return ((x - mean) / (deviation + epsilon)).to(x.dtype)


@reference("LRN")
def lrn(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    # For an even size, torch's own puts the extra neighbour on the other side.
    squares = padded(precise(x).square().movedim(1, -1), [((size - 1) // 2, size // 2)])
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (x / (bias + alpha * means) ** beta).to(x.dtype)
