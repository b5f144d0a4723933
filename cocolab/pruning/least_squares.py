"""Least squares under a scheme: the sparse weight whose output is nearest to a target.

ADMM chooses the zeros, and conjugate gradients polish what is left. Every array here has the
convolution's group for its first axis, and all filters are solved together.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cocolab.pruning.moments import Moments

# These three are relative to a Hessian with a unit diagonal.
RIDGE = 0.01  # the least pull toward the dense weights
RHO = 0.5  # ADMM's penalty. With only one value, one factorisation serves every round.
RELAXATION = 1.5  # stepping past each solution roughly halves the rounds
POLISH_STEPS = 3

# From a weight, and the squared change in the output that each entry accounts for, to a mask.
Choice = Callable[[Tensor, Tensor], Tensor]


def fit(
    moments: Moments, dense: Tensor, choose: Choice, *, rounds: int, intercept: bool
) -> tuple[Tensor, Tensor]:
    """The weight, shaped like `dense`, and each filter's constant term (zero if it has none)."""
    hessian, cross = moments.xx, moments.yx
    if intercept:
        hessian, cross = hessian - moments.x.mT @ moments.x, cross - moments.y @ moments.x

    # Scale each column of X to unit variance, so that a weight's size is its effect on the output.
    scale = _column_scales(hessian, moments.xx)
    start = dense.reshape(cross.shape) * scale
    # The fewer rows there are for each unknown, the more the dense weights are worth as evidence.
    ridge = RIDGE + 0.05 * hessian.shape[-1] / moments.rows
    hessian = (hessian / scale).div_(scale.mT)
    _diagonal(hessian).add_(ridge)
    cross = cross / scale + ridge * start

    def mask_of(scaled: Tensor) -> Tensor:
        weight, effects = scaled / scale, scaled.square()
        return choose(weight.reshape(dense.shape), effects.reshape(dense.shape)).reshape(
            cross.shape
        )

    scaled, mask = _admm(hessian, cross, start, mask_of, rounds)
    weight = _conjugate_gradients(hessian, cross, scaled, mask) / scale
    constant = (moments.y - weight @ moments.x.mT) * intercept
    return weight.reshape(dense.shape), constant.flatten()


def _column_scales(hessian: Tensor, uncentred: Tensor) -> Tensor:
    """Standard deviations, with floors that keep dead or constant inputs from blowing up."""
    variance = _diagonal(hessian).clamp(min=0)
    rounding = 1e-4 * _diagonal(uncentred)  # what is left of a constant after centring
    alive = variance[variance > rounding]
    floor = 1e-3 * alive.median() if len(alive) else 1.0
    return (variance + rounding + floor).sqrt()[:, None]


def _admm(
    hessian: Tensor, cross: Tensor, start: Tensor, mask_of: Callable[[Tensor], Tensor], rounds: int
) -> tuple[Tensor, Tensor]:
    """Alternate between the best free weight near the sparse one, and its projection."""
    penalised = hessian.clone()
    _diagonal(penalised).add_(RHO)
    factor = torch.linalg.cholesky(penalised)

    mask = mask_of(start)
    sparse, dual = start * mask, torch.zeros_like(start)
    for _ in range(rounds):
        free = torch.cholesky_solve((cross + RHO * (sparse - dual)).mT, factor).mT
        wanted = dual + sparse.lerp(free, RELAXATION)
        mask = mask_of(wanted)
        sparse = wanted * mask
        dual = wanted - sparse
    return sparse, mask


def _conjugate_gradients(hessian: Tensor, cross: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """Move toward the best weight on this mask. Each filter takes steps of its own length."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(dim=2, keepdim=True)

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        return torch.where(below > 0, above / below, 0)  # a filter that is empty, or solved, rests

    direction = residual = (cross - weight @ hessian) * mask
    for _ in range(POLISH_STEPS):
        curved, error = (direction @ hessian) * mask, dot(residual, residual)
        step = ratio(error, dot(direction, curved))
        weight, residual = weight + step * direction, residual - step * curved
        direction = residual + ratio(dot(residual, residual), error) * direction
    return weight


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
