"""Least squares under a scheme: the sparse weight whose output is nearest to a target.

ADMM chooses the zeros, and conjugate gradients polish what is left. Every array here has the
convolution's group for its first axis, and all filters are solved together.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cocolab.pruning.calibration.moments import Moments
from cocolab.pruning.jobs import Job
from cocolab.pruning.layers import PrunableLayer
from cocolab.support.progress import checkpoint

# RIDGE and RHO are relative to a Hessian with a unit diagonal.
RIDGE = 0.01  # the least pull toward the dense weights
RHO = 0.5  # ADMM's penalty. With only one value, one factorisation serves every round.
RELAXATION = 1.5  # stepping past each solution saves rounds
POLISH_STEPS = 3
CAUTION = 1.7  # the further pull when there are only as many positions as unknowns
POSITIONS_FOR_A_VARIANCE = 100
MOST_STRETCH = 2.0

# From a weight, and the squared change in the output that each entry accounts for, to a mask.
Choice = Callable[[Tensor, Tensor], Tensor]


def solve(
    job: Job, sums: Moments, weight: Tensor, influence: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Runs `fit` under the job's scheme. The weight is taken and returned as it is stored."""
    reoriented = job.layer.reoriented
    weight = reoriented(weight).contiguous()
    present = weight != 0  # a weight that was pruned before stays so
    worth = present * floored(influence).reshape(-1, *[1] * (weight.ndim - 1))

    def choose(candidate: Tensor, effects: Tensor) -> Tensor:
        if not effects.sum().isfinite():
            raise FloatingPointError
        return reoriented(job.mask(reoriented(candidate), reoriented(effects * worth))) & present

    found, constant = fit(sums, weight, choose, **options)
    return reoriented(found), constant


def fit(
    moments: Moments, dense: Tensor, choose: Choice, *, rounds: int, centred: bool, rectified: bool
) -> tuple[Tensor, Tensor]:
    """Returns the sparse weight, shaped like `dense`, and each filter's constant term.

    Only a `centred` fit has such a term. A `rectified` layer is one whose output meets a ReLU.
    """
    hessian, cross = moments.xx, moments.yx
    if centred:
        hessian, cross = hessian - moments.x.mT @ moments.x, cross - moments.y @ moments.x

    # Scale each column of X to unit variance, so that a weight's size is its effect on the output.
    scale = _column_scales(hessian, moments.xx)
    hessian, cross = (hessian / scale).div_(scale.mT), cross / scale
    start = dense.reshape(cross.shape) * scale
    caution = CAUTION * hessian.shape[-1] / moments.positions
    _pull_toward(start, hessian, cross, caution, taps=dense[0, 0].numel())

    def mask_of(scaled: Tensor) -> Tensor:
        weight, effects = (part.reshape(dense.shape) for part in (scaled / scale, scaled.square()))
        return choose(weight, effects).reshape(cross.shape)

    scaled, mask = _admm(hessian, cross, start, mask_of, rounds)
    weight = _conjugate_gradients(hessian, cross, scaled, mask) / scale
    if rectified and moments.positions >= POSITIONS_FOR_A_VARIANCE:
        weight = weight * _stretch(weight, moments, centred=centred)
    constant = (moments.y - weight @ moments.x.mT) * centred
    return weight.reshape(dense.shape), constant.flatten()


def bytes_to_fit(layer: PrunableLayer) -> int:
    """The memory that a fit needs: four matrices that are square in a filter's length."""
    return 4 * layer.shape[1:].numel() ** 2 * torch.float32.itemsize


def floored(importance: Tensor) -> Tensor:
    """Adds a small floor, which ranks the filters of no importance and saves dividing by zero."""
    return importance + (1e-4 * importance[importance > 0].median() if importance.any() else 1)


def _column_scales(hessian: Tensor, uncentred: Tensor) -> Tensor:
    """Standard deviations, with floors that keep dead or constant inputs from blowing up."""
    variance = _diagonal(hessian).clamp(min=0)
    rounding = 1e-4 * _diagonal(uncentred)  # what is left of a constant after centring
    alive = variance[variance > rounding]
    floor = 1e-3 * alive.median() if len(alive) else 1.0
    return (variance + rounding + floor).sqrt()[:, None]


def _pull_toward(start: Tensor, hessian: Tensor, cross: Tensor, caution: float, taps: int) -> None:
    """Add, in place, a penalty for leaving the dense weights.

    With few positions for each unknown, the correlations between channels are largely chance, and
    a fit that trusts them fails on new inputs. Those between one kernel's taps are sound. So the
    penalty is the error that the change would cause were the channels independent.
    """
    by_channel = hessian.unflatten(2, (-1, taps)).unflatten(1, (-1, taps))
    within_kernels = by_channel.diagonal(dim1=1, dim2=3)  # group, tap, tap, channel
    penalty = caution * within_kernels + RIDGE * torch.eye(taps, dtype=torch.float32)[:, :, None]
    cross += torch.einsum("gfci,gijc->gfcj", start.unflatten(2, (-1, taps)), penalty).flatten(2)
    within_kernels += penalty
    # Back to a unit diagonal, which moves no solution.
    hessian /= 1 + caution
    cross /= 1 + caution


def _stretch(weight: Tensor, moments: Moments, *, centred: bool) -> Tensor:
    """For each filter, the factor that gives its output the target's spread.

    Least squares shrinks what it cannot predict toward the mean. A ReLU passes only the upper
    tail, so the shrunken layer would fire too seldom, and each later layer would see less.
    """
    wanted, found = moments.y_variance, (weight @ moments.xx * weight).sum(dim=2, keepdim=True)
    if centred:
        found = found - (weight @ moments.x.mT).square()
    else:
        wanted = wanted + moments.y.square()
    return torch.where(found > 0, wanted / found, 1).sqrt().clamp(1, MOST_STRETCH)


def _admm(
    hessian: Tensor, cross: Tensor, start: Tensor, mask_of: Callable[[Tensor], Tensor], rounds: int
) -> tuple[Tensor, Tensor]:
    """Alternate between the best free weight near the sparse one, and its projection."""
    penalised = hessian.clone()
    _diagonal(penalised).add_(RHO)
    factor = torch.linalg.cholesky(penalised)

    def solve(rows: Tensor) -> Tensor:  # torch.cholesky_solve would copy the factor each time
        halfway = torch.linalg.solve_triangular(factor.mT, rows, upper=True, left=False)
        return torch.linalg.solve_triangular(factor, halfway, upper=False, left=False)

    mask = mask_of(start)
    sparse, dual = start * mask, torch.zeros_like(start)
    for _ in range(rounds):
        checkpoint()
        free = solve(cross + RHO * (sparse - dual))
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
        checkpoint()
        curved, error = (direction @ hessian) * mask, dot(residual, residual)
        step = ratio(error, dot(direction, curved))
        weight, residual = weight + step * direction, residual - step * curved
        direction = residual + ratio(dot(residual, residual), error) * direction
    return weight


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
