"""Pattern sets: which few of its nine weights a 3x3 kernel may keep."""

from collections.abc import Iterable

import torch
from torch import Tensor

# The positions that a kernel keeps, numbered 0 to 8 by rows.
Pattern = tuple[int, ...]

CENTRE = 4
AROUND = (0, 1, 2, 3, 5, 6, 7, 8)

# Each is a plus sign with one arm removed (Ma et al., PCONV, 2020).
PCONV: tuple[Pattern, ...] = ((1, 3, 4, 5), (1, 3, 4, 7), (3, 4, 5, 7), (1, 4, 5, 7))


def most_frequent(scores: Iterable[Tensor], count: int, entries: int) -> tuple[Pattern, ...]:
    """The commonest natural patterns among 3x3 kernels, commonest first, and at most `count`.

    A kernel's natural pattern is its centre and its best other positions, `entries` in all
    (Niu et al., PatDNN, 2020). Ties go to the lowest positions, so that results repeat.
    """
    bits = 2 ** torch.tensor(AROUND)
    tally = torch.zeros(2**9, dtype=torch.long)
    for layer in scores:
        kernels = layer.reshape(-1, 9)
        around = kernels[kernels.any(dim=1)][:, AROUND]  # an absent kernel has no vote
        best = around.argsort(dim=1, descending=True, stable=True)[:, : entries - 1]
        tally += torch.bincount(bits[best].sum(dim=1) + 2**CENTRE, minlength=len(tally))

    votes = {_positions(code): n for code, n in enumerate(tally.tolist()) if n}
    ranked = sorted(votes, key=lambda pattern: (-votes[pattern], pattern))
    return tuple(ranked[:count]) or (tuple(sorted((CENTRE, *AROUND[: entries - 1]))),)


def as_masks(patterns: Iterable[Pattern]) -> Tensor:
    """Turns each pattern into a boolean row of nine."""
    return torch.tensor([[position in pattern for position in range(9)] for pattern in patterns])


def _positions(code: int) -> Pattern:
    return tuple(position for position in range(9) if code >> position & 1)
