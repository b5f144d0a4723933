"""Rounds a weight one column at a time, and lets later columns make up for the errors (GPTQ).

A layer's inputs are correlated, so an error in one weight can be undone by changing others. With
`H` the inputs' second moments, errors `e` cost `eᵀHe`. Factor `H` as `LᵀDL`, with `L` lower
triangular, and that is a sum of squares, each of which adds one column's error to earlier ones.
"""

import torch
from torch import Tensor

from cocolab.compiler.calibration.readings import Pile
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import LARGEST_WEIGHT, as_scales
from cocolab.support.products import product

_BLOCK = 576  # columns that make up for one another, so that time and memory grow with the weight
_ROWS_AT_ONCE = 256  # a product with fewer is bound by reading and writing its sums
_BATCH = 32  # columns whose errors are passed on together
# Moments from few rows show correlations that are not there, so their diagonal is raised.
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.25


class Moments:
    """The second moments of what a weight multiplies: for each group, in blocks of columns."""

    def __init__(self, weight: Tensor, groups: int) -> None:
        columns, self.groups = weight[0].numel(), groups
        self.width, self.rows = ceil_div(columns, ceil_div(columns, _BLOCK)), 0
        sides = (min(self.width, columns - first) for first in range(0, columns, self.width))
        self._blocks = [weight.new_zeros(groups, side, side) for side in sides]
        self._waiting = Pile()

    def add(self, windows: Tensor) -> None:
        self._waiting.add(windows)
        self.rows += len(windows)
        if len(self._waiting) >= _ROWS_AT_ONCE:
            self.blocks()

    def blocks(self) -> list[Tensor]:
        """Add in the rows that are waiting, and give the sums."""
        if self._waiting:
            columns = self._waiting.rows.view(len(self._waiting), self.groups, -1).permute(1, 2, 0)
            for block, part in zip(self._blocks, columns.split(self.width, dim=1), strict=True):
                own = part.contiguous()
                block += product(own[0], own[0].T) if self.groups == 1 else own @ own.mT
            self._waiting.clear()
        return self._blocks


def compensated(weight: Tensor, gains: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    """Find codes, as `[filter, column]`, and each filter's scale, for inputs times these gains."""
    groups = moments.groups
    by_column = gains.repeat_interleave(weight[0, 0].numel()).view(groups, 1, -1)
    steps = weight.reshape(groups, -1, by_column.shape[2]) / by_column
    largest = torch.maximum(steps.amax(dim=2, keepdim=True), -steps.amin(dim=2, keepdim=True))
    scales = torch.from_numpy(as_scales(largest.numpy() / LARGEST_WEIGHT))
    steps /= scales
    parts = (each.split(moments.width, dim=2) for each in (steps, by_column.double()))
    codes = [
        _block(part.mT, _damped(block * gain * gain.mT, moments.rows)).mT.to(torch.int8)
        for block, part, gain in zip(moments.blocks(), *parts, strict=True)
    ]
    return torch.cat(codes, dim=2).flatten(0, 1), scales.flatten()


def _damped(moments: Tensor, rows: int) -> Tensor:
    """Make moments safe to factor. Those that are all zero, or overflowed, correlate nothing."""
    mean = moments.diagonal(dim1=1, dim2=2).mean(dim=1).view(-1, 1, 1)
    moments = (moments / mean).where(mean.isfinite() & (mean > 0), 0)
    share = _DAMPING_FOR_FEW_ROWS * moments.shape[1] / max(rows, 1)
    moments.diagonal(dim1=1, dim2=2).mul_(1 + share).add_(_DAMPING)
    return moments


def _block(steps: Tensor, moments: Tensor) -> Tensor:
    """Round `steps[group, column, filter]`, the strongest columns first. Zeros stay zero."""
    order = moments.diagonal(dim1=1, dim2=2).sum(dim=0).argsort(descending=True, stable=True)
    steps, moments = steps[:, order].contiguous(), moments[:, order][:, :, order]
    lower = torch.linalg.cholesky(moments.flip(1, 2)).flip(1, 2).mT
    lower = (lower / lower.diagonal(dim1=1, dim2=2)[..., None]).float()
    limits = LARGEST_WEIGHT * steps.ne(0).float()
    floors, errors = -limits, torch.zeros_like(steps)
    for first in range(0, len(order), _BATCH):
        batch = slice(first, first + _BATCH)
        aims = steps[:, batch] - lower[:, batch, :first] @ errors[:, :first]
        for j, aim in enumerate(aims.split(1, dim=1), first):
            aim.baddbmm_(lower[:, j, None, first:j], errors[:, first:j], alpha=-1)
            errors[:, j] = aim[:, 0].round_().clamp_(floors[:, j], limits[:, j]) - steps[:, j]
    return (steps + errors).round()[:, order.argsort()]
