"""What errors in a layer's output cost, read from the gradients that reach it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

MOST_TRUST = 0.9  # in a measured correlation, so that no error is ever taken to be free
UNEVEN = 2  # shares of tokens count if they leave a fit with so many times fewer rows, in effect


@dataclass(frozen=True)
class Influence:
    """The cost of an error in each filter and, for a Winograd layer, how errors add up.

    A fit that knows those correlations lets one filter make up for another, and leaves its error
    in the fine detail that later layers average away.
    """

    filters: Tensor
    between_filters: Tensor | None = None
    between_cells: Tensor | None = None  # of a square of outputs
    tokens: Tensor | None = None  # each one's share of a fit's rows, if a few matter most


class GradientSums:
    """Adds up the gradients at one layer, which makes squares of outputs with this side."""

    def __init__(self, filters: int, square: int) -> None:
        self._square, self._energy = square, torch.zeros(filters, dtype=torch.float32)
        # Alternate samples go to two sums. What the two do not agree on is noise.
        self._halves = self._energy.new_zeros(2, filters, filters) if square > 1 else None
        self._tokens = self._energy.new_zeros(())
        self._cells, self._seen = self._energy.new_zeros(square**2, square**2), 0

    def add(self, gradient: Tensor) -> None:
        """Takes a batch, as (sample, filter, token) or (sample, filter, row, column)."""
        squares = gradient.flatten(2).square()
        self._energy += squares.sum(dim=(0, 2))
        if gradient.ndim == 3:
            self._tokens = self._tokens + squares.sum(dim=(0, 1))
        if self._halves is None:
            return
        for sample in gradient.flatten(2):
            self._halves[self._seen % 2].addmm_(sample, sample.T)
            self._seen += 1
        side, (height, width) = self._square, gradient.shape[2:]
        whole = functional.pad(gradient, (0, -width % side, 0, -height % side))
        squares = whole.unfold(2, side, side).unfold(3, side, side).reshape(-1, side**2)
        self._cells.addmm_(squares.T, squares)

    def influence(self) -> Influence | None:
        """The influence, or None if the gradients were all zero or overflowed."""
        if not 0 < (mean := self._energy.mean()) < torch.inf:
            return None
        if self._halves is None:
            return Influence(self._energy / mean, tokens=self._token_shares())
        sizes = torch.where(self._energy > 0, self._energy, 1).sqrt()
        first, second = (half.fill_diagonal_(0) for half in self._halves / sizes / sizes[:, None])
        signal = 4 * (first * second).sum() / (first + second).square().sum()
        filters = (MOST_TRUST * signal.nan_to_num(0).clamp(0, 1) * (first + second)).fill_diagonal_(
            1
        )
        cells = self._cells / self._cells.diagonal().mean()
        unrelated = torch.eye(len(cells), dtype=cells.dtype)
        return Influence(self._energy / mean, filters, unrelated.lerp(cells, MOST_TRUST))

    def _token_shares(self) -> Tensor | None:
        """The roots of the tokens' costs, with a sum of 1, or None if they are nearly even.

        By the costs themselves a class token's few rows would decide, and be learnt by heart.
        """
        shares = self._tokens.double().sqrt()
        shares /= shares.sum()
        return shares if shares.numel() * shares.square().sum() > UNEVEN else None
