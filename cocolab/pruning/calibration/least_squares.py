"""Least squares under a scheme: the sparse weight whose output is nearest to a target.

ADMM chooses the zeros, and conjugate gradients polish what is left. Whole channels are chosen by
`elimination`, and the rest refitted exactly. Every array here has the convolution's group for its
first axis, and all filters are solved together.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cocolab.pruning.calibration.influence import Influence
from cocolab.pruning.calibration.moments import Moments
from cocolab.pruning.calibration.objectives import ROUNDING, Factorised, Kronecker, Objective, ratio
from cocolab.pruning.calibration.wide import KernelMoments, WithinKernels
from cocolab.pruning.jobs import Job
from cocolab.pruning.layers import Kind, PrunableLayer
from cocolab.pruning.schemes import Slices
from cocolab.support.products import product
from cocolab.support.progress import checkpoint

RELAXATION = 1.5  # stepping past each solution saves rounds
POSITIONS_FOR_A_VARIANCE = 100
MOST_STRETCH = 2.0
NEARLY_ALL = 0.999


class LeastSquares:
    """One layer's problem. What is dear to prepare is kept, so that further jobs cost less.

    Only a `centred` fit has a constant term. A `rectified` layer is one whose output meets a ReLU.
    """

    def __init__(
        self,
        layer: PrunableLayer,
        moments: Moments | KernelMoments,
        weight: Tensor,
        influence: Influence,
        *,
        centred: bool,
        rectified: bool,
    ) -> None:
        self._dense = dense = layer.reoriented(weight).contiguous()
        self._moments = moments = moments if centred else moments.about_zero()
        self._worth = worth = floored(influence.filters)
        self._rectified = rectified

        # Each column of X is scaled to unit variance, so a weight's size is its effect.
        self._scale = scale = _column_scales(moments)
        self._start = start = dense.reshape(*moments.y.shape[:2], -1) * scale
        self._objective: Objective
        taps, between_filters = dense[0, 0].numel(), influence.between_filters
        if isinstance(moments, KernelMoments):
            self._objective = WithinKernels(moments, scale, start)
        elif layer.kind is Kind.PLACES:
            self._objective = Kronecker(moments, scale, start, taps, worth, between_filters)
        else:
            self._objective = Factorised(moments, scale, start, taps, worth)

    def solve(self, job: Job, rounds: int) -> tuple[Tensor, Tensor]:
        """Returns the sparse weight, stored as the dense one is, and each filter's constant."""
        objective, moments = self._objective, self._moments
        if isinstance(objective, Factorised) and self._keeps_whole_channels(job):
            scaled = self._by_elimination(objective, job)
        else:
            scaled, mask = _admm(objective, self._start, self._projection(job), rounds)
            scaled = _conjugate_gradients(objective, scaled, mask, objective.polish_steps(rounds))
        found = scaled.div_(self._scale)
        if self._rectified and isinstance(moments, Moments):
            found *= _stretch(found, moments)
        constant = moments.y - found @ moments.x.mT
        if not constant.isfinite().all():
            raise FloatingPointError
        return job.layer.reoriented(found.reshape(self._dense.shape)), constant.flatten()

    def _keeps_whole_channels(self, job: Job) -> bool:
        """Whether all filters will read the same columns, but for a few chance zeros."""
        is_full = self._dense.count_nonzero() >= NEARLY_ALL * self._dense.numel()
        by_channel = isinstance(job.scheme, Slices) and job.scheme.axis == 1
        return by_channel and len(self._start) == 1 and bool(is_full)

    def _by_elimination(self, objective: Factorised, job: Job) -> Tensor:
        reoriented, dense = job.layer.reoriented, self._dense
        scores = torch.zeros_like(dense)
        scores.view(*dense.shape[:2], -1)[0, :, 0] = objective.channel_ranks
        kept = reoriented(job.mask(reoriented(dense), reoriented(scores)))[0].flatten()
        best = objective.best_on(kept.nonzero()[:, 0])
        return best.masked_fill_(dense.view_as(best) == 0, 0)

    def _projection(self, job: Job) -> Callable[[Tensor], Tensor]:
        """The function from a scaled weight to the job's mask for it."""
        reoriented, shape = job.layer.reoriented, self._dense.shape
        present = self._dense != 0  # a weight that was pruned before stays so
        worth = self._worth.reshape(-1, *[1] * (len(shape) - 1))
        is_full = bool(present.all())

        def mask_of(scaled: Tensor) -> Tensor:
            plain, effects = (scaled / self._scale).reshape(shape), scaled.square().reshape(shape)
            if not effects.sum().isfinite():
                raise FloatingPointError
            effects *= worth if is_full else worth * present
            mask = reoriented(job.mask(reoriented(plain), reoriented(effects)))
            return (mask if is_full else mask & present).reshape(scaled.shape)

        return mask_of


def floored(importance: Tensor) -> Tensor:
    """Adds a small floor, which ranks the filters of no importance and saves dividing by zero."""
    return importance + (1e-4 * importance[importance > 0].median() if importance.any() else 1)


def _column_scales(moments: Moments | KernelMoments) -> Tensor:
    """Standard deviations, with floors that keep dead or constant inputs from blowing up."""
    uncentred = moments.squares
    variance = (uncentred - moments.x.square()).clamp(min=0)
    if not variance.isfinite().all():
        raise FloatingPointError
    rounding = ROUNDING * uncentred.abs()  # what is left of a constant after centring
    alive = variance[variance > rounding]
    floor = 1e-3 * alive.median() if len(alive) else 1.0
    return (variance + rounding + floor).sqrt()


def _stretch(weight: Tensor, moments: Moments) -> Tensor:
    """For each filter, the factor that gives its output the target's spread.

    Least squares shrinks what it cannot predict toward the mean. A ReLU passes only the upper
    tail, so the shrunken layer would fire too seldom, and each later layer would see less.
    """
    if moments.positions < POSITIONS_FOR_A_VARIANCE:
        return torch.ones_like(moments.y)
    found = (product(weight, moments.xx.mT) * weight).sum(dim=2, keepdim=True)
    found = found - (weight @ moments.x.mT).square()
    return torch.where(found > 0, moments.y_variance / found, 1).sqrt().clamp(1, MOST_STRETCH)


def _admm(
    objective: Objective, start: Tensor, mask_of: Callable[[Tensor], Tensor], rounds: int
) -> tuple[Tensor, Tensor]:
    """Alternate between the best free weight near the sparse one, and its projection."""
    mask, penalties = mask_of(start), objective.penalties(rounds)
    if not penalties:
        return start * mask, mask
    sparse, dual, best_near = start * mask, torch.zeros_like(start), objective.pursuit()
    for before, penalty in zip([penalties[0], *penalties], penalties, strict=False):
        checkpoint()
        dual *= before / penalty  # it is the multiplier over the penalty
        free = best_near(sparse - dual, penalty)
        wanted = dual.add_(sparse.lerp_(free, RELAXATION))
        mask = mask_of(wanted)
        sparse = wanted * mask
        dual = wanted.sub_(sparse)
    return sparse, mask


def _conjugate_gradients(objective: Objective, weight: Tensor, mask: Tensor, steps: int) -> Tensor:
    """Move toward the best weight on this mask. Independent filters take steps of their own."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(dim=objective.together, keepdim=True)

    if not steps:
        return weight
    residual = objective.downhill(weight) * mask
    direction, error = torch.zeros_like(weight), weight.new_zeros(())
    for _ in range(steps):
        checkpoint()
        guess = objective.preconditioned(residual) * mask
        before, error = error, dot(residual, guess)
        direction = guess + ratio(error, before) * direction
        curved = objective.curved(direction) * mask
        step = ratio(error, dot(direction, curved))
        weight, residual = weight + step * direction, residual - step * curved
    return weight
