"""A layer's squared error as a function of its weight, in the two forms that the solver works on.

Both take a weight as (group, filter, column), with each column of X scaled to unit variance. Both
add a penalty for leaving the dense weights. With few positions for each unknown, the correlations
between channels are largely chance, and a fit that trusts them fails on new inputs. Those within
one kernel are sound. So the penalty is the error that the change would cause were the channels
independent.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cocolab.pruning.calibration.elimination import order_of_elimination
from cocolab.pruning.calibration.moments import Moments
from cocolab.support.products import product

CAUTION = 1.7  # the penalty's strength when there are only as many positions as unknowns
ROUNDING = 1e-4  # of a second moment


class Objective(Protocol):
    """A quadratic in the weight. Its Hessian has about a unit diagonal."""

    together: tuple[int, ...]  # the axes of a weight along which its entries depend on each other

    def penalties(self, rounds: int) -> Sequence[float]:
        """ADMM's penalty for each round."""

    def polish_steps(self, rounds: int) -> int:
        """How many steps of conjugate gradients follow them."""

    def pursuit(self) -> Callable[[Tensor, float], Tensor]:
        """Starts a run of ADMM, and gives its step, a function of an anchor and a penalty.

        That nears the weight with the least sum of error and penalty times squared distance.
        """

    def downhill(self, weight: Tensor) -> Tensor:
        """Minus the gradient."""

    def curved(self, direction: Tensor) -> Tensor:
        """The product with the Hessian."""

    def preconditioned(self, residual: Tensor) -> Tensor:
        """A cheap guess at the product with the Hessian's inverse."""


def rising(low: float, high: float, rounds: int) -> list[float]:
    """Penalties for ADMM: a low one lets the zeros move, and a high one settles them."""
    return np.geomspace(high, low, rounds)[::-1].tolist()


def varies(moments: Moments) -> Tensor:
    """Which columns are not constant. Centring leaves only rounding of the others' moments."""
    return moments.squares - moments.x.square() > ROUNDING * moments.squares.abs()


def ratio(above: Tensor, below: Tensor) -> Tensor:
    """The length of a step. A filter that is empty, or solved, rests."""
    return torch.where(below > 0, above / below, 0)


class Factorised:
    """For filters that are fitted each by itself. One inverse serves every round of every job."""

    RIDGE = 0.01  # the least pull toward the dense weights
    PENALTIES, INVERTED_PENALTY, POLISH_STEPS = (0.1, 1.0), 0.3, 3
    together: tuple[int, ...] = (2,)

    def __init__(
        self, moments: Moments, scale: Tensor, start: Tensor, taps: int, worth: Tensor
    ) -> None:
        prior = _Prior(moments, scale, taps, self.RIDGE)
        hessian = torch.baddbmm(moments.xx, moments.x.mT, moments.x, alpha=-1)
        units = scale.where(varies(moments), torch.inf)
        hessian.div_(units).div_(units.mT)
        _within_kernels(hessian, taps).add_(prior.blocks)
        self._hessian = hessian.div_(prior.growth)
        self._cross = prior.cross(moments, scale, start)
        self._start, self._taps, self._worth = start, taps, worth

    def penalties(self, rounds: int) -> Sequence[float]:
        # A kernel's taps stand in for each other, so its zeros have further to move.
        return rising(*self.PENALTIES, rounds if self._taps == 1 else 2 * rounds)

    def polish_steps(self, rounds: int) -> int:
        return self.POLISH_STEPS

    def pursuit(self) -> Callable[[Tensor, float], Tensor]:
        """Each round goes on from the last, along the line that is right for one penalty.

        That takes one product, where an exact solution would need an inverse for each penalty.
        """
        free, downhill = self._start.clone(), self.downhill(self._start)

        def nearer(anchor: Tensor, penalty: float) -> Tensor:
            residual = downhill.add(anchor - free, alpha=penalty)
            line = self.preconditioned(residual)
            slope = torch.linalg.vecdot(residual, line)
            curvature = slope + (penalty - self.INVERTED_PENALTY) * torch.linalg.vecdot(line, line)
            step = ratio(slope, curvature)[..., None]
            curved = residual.sub_(line, alpha=self.INVERTED_PENALTY)
            downhill.addcmul_(curved, step, value=-1)
            return free.addcmul_(line, step)

        return nearer

    def downhill(self, weight: Tensor) -> Tensor:
        return self._cross - self.curved(weight)

    def curved(self, direction: Tensor) -> Tensor:
        return product(direction, self._hessian.mT)

    def preconditioned(self, residual: Tensor) -> Tensor:
        return product(residual, self._inverse)

    @cached_property
    def channel_ranks(self) -> Tensor:
        """For a layer of one group: 1 for the channel that should go first, 2 for the next, ..."""
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self._hessian[0]))
        best = product(self._cross[0], inverse).mul_(self._worth.sqrt()[:, None])
        return order_of_elimination(inverse, best, self._taps).argsort() + 1

    def best_on(self, columns: Tensor) -> Tensor:
        """For a layer of one group: the best weight that reads only these columns."""
        factor = torch.linalg.cholesky(self._hessian[0, columns].index_select(1, columns))
        kept = torch.cholesky_solve(self._cross[0].T[columns], factor)
        return torch.zeros_like(self._cross).index_copy_(2, columns, kept.T[None])

    @cached_property
    def _inverse(self) -> Tensor:
        penalised = self._hessian.clone()
        penalised.diagonal(dim1=1, dim2=2).add_(self.INVERTED_PENALTY)
        factor = torch.linalg.cholesky(penalised)
        del penalised
        return torch.cholesky_inverse(factor)


class Kronecker:
    """For a Winograd layer, whose Hessian is too large to factorise and needs many rounds.

    The zeros are chosen under the nearest product of three small matrices, for filters, channels
    and places. That is diagonal in their eigenvectors, so a round is cheap at any penalty. The
    polish has the true Hessian, which is never copied.
    """

    RIDGE = 5e-4  # places stand in for each other by large moves, which more would forbid
    PENALTIES, ROUNDS_FOR_ONE, DAMPING = (0.02, 1.5), 4, 0.2
    together: tuple[int, ...] = (1, 2)

    def __init__(
        self,
        moments: Moments,
        scale: Tensor,
        start: Tensor,
        places: int,
        worth: Tensor,
        between_filters: Tensor | None,
    ) -> None:
        self._moments, self._scale, self._start = moments, scale, start
        self._prior = _Prior(moments, scale, places, self.RIDGE)
        self._cross = self._prior.cross(moments, scale, start)
        if between_filters is None:
            between_filters = torch.eye(len(worth), dtype=worth.dtype)
        self._sizes = worth.sqrt()[:, None]
        self._filters = between_filters * self._sizes * self._sizes.T

        between_places = self._prior.kernels[0].mean(dim=2)
        factors = between_places, between_filters, self._between_channels(between_places)
        values, self._bases = zip(*map(torch.linalg.eigh, factors), strict=True)
        of_places, of_filters, of_channels = (each.clamp(min=0) for each in values)
        of_columns = of_places[:, None] * of_channels + self.RIDGE
        self._spectrum = of_columns[:, None] * of_filters[:, None]  # place, filter, channel

    def penalties(self, rounds: int) -> Sequence[float]:
        return rising(*self.PENALTIES, self.ROUNDS_FOR_ONE * rounds)

    def polish_steps(self, rounds: int) -> int:
        return rounds

    def pursuit(self) -> Callable[[Tensor, float], Tensor]:
        return self._best_near

    def _best_near(self, anchor: Tensor, penalty: float) -> Tensor:
        pull = (anchor - self._start).mul_(penalty * self._sizes)
        return torch.addcdiv(self._start, self._solved(pull, penalty), self._sizes)

    def downhill(self, weight: Tensor) -> Tensor:
        return product(self._filters, self._cross - self._along_columns(weight))

    def curved(self, direction: Tensor) -> Tensor:
        return product(self._filters, self._along_columns(direction))

    def preconditioned(self, residual: Tensor) -> Tensor:
        # Damped, as the inverse of the whole is far from that of the part under a mask.
        return self._solved(residual / self._sizes, self.DAMPING).div_(self._sizes)

    def _along_columns(self, weight: Tensor) -> Tensor:
        plain, x = weight / self._scale, self._moments.x
        measured = (product(plain, self._moments.xx.mT) - plain @ x.mT * x).div_(self._scale)
        return measured.add_(self._prior.times(weight)).div_(self._prior.growth)

    def _solved(self, rows: Tensor, penalty: float) -> Tensor:
        """Multiplies by the inverse of the three matrices' product plus the penalty."""
        places, filters, channels = self._bases
        by_filter = product(filters.T, rows[0]).view(-1, len(places))
        turned = product(places.T.contiguous(), by_filter.T).view_as(self._spectrum)
        turned = product(product(turned, channels).div_(self._spectrum + penalty), channels.T)
        by_filter = turned.flatten(1).T @ places.T
        return product(filters, by_filter.view_as(rows))

    def _between_channels(self, between_places: Tensor) -> Tensor:
        """The matrix whose Kronecker product with this one is nearest to the Hessian."""
        places = len(between_places)
        x, scale = (each.reshape(-1, places) for each in (self._moments.x, self._scale))
        strips = self._moments.xx.reshape(len(x), places, len(x), places)
        rows = [
            (
                (strip - mean[:, None, None] * x) / scale * (between_places / own[:, None])[:, None]
            ).sum(dim=(0, 2))
            for strip, mean, own in zip(strips, x, scale, strict=True)
        ]
        measured = torch.stack(rows) / between_places.square().sum().clamp(min=1e-12)
        return measured.lerp(measured.diag().diag(), 1 - 1 / self._prior.growth)


class _Prior:
    """The penalty for leaving the dense weights, which has a small block for each kernel."""

    def __init__(self, moments: Moments, scale: Tensor, taps: int, ridge: float) -> None:
        caution = CAUTION * scale.shape[-1] / moments.positions
        units = scale.where(varies(moments), torch.inf)
        x, scale = (each[:, 0].unflatten(1, (-1, taps)).mT for each in (moments.x, units))
        centred = _within_kernels(moments.xx, taps) - x[:, None] * x[:, :, None]
        self.kernels = centred / scale[:, None] / scale[:, :, None]  # group, tap, tap, channel
        self.blocks = caution * self.kernels + ridge * torch.eye(taps, dtype=x.dtype)[:, :, None]
        self.growth = 1 + caution  # of the diagonal. Dividing by it moves no solution.

    def times(self, weight: Tensor) -> Tensor:
        if self.blocks.shape[1] == 1:
            return weight * self.blocks[:, 0]
        kernels = weight.unflatten(2, (-1, self.blocks.shape[1]))
        return torch.einsum("gfci,gijc->gfcj", kernels, self.blocks).flatten(2)

    def cross(self, moments: Moments, scale: Tensor, start: Tensor) -> Tensor:
        """Y'X, centred and scaled, with the pull toward `start`."""
        measured = (moments.yx - moments.y @ moments.x) / scale * varies(moments)
        return (measured + self.times(start)) / self.growth


def _within_kernels(matrices: Tensor, taps: int) -> Tensor:
    """A view of the blocks on the diagonal, as (group, tap, tap, channel)."""
    return matrices.unflatten(2, (-1, taps)).unflatten(1, (-1, taps)).diagonal(dim1=1, dim2=3)
