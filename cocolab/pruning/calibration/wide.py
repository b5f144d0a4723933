"""The fit of a layer whose filters are so long that X'X would not fit in memory.

Only the blocks of X'X within each kernel are kept, as if the channels were independent. Little is
lost, as the prior would trust little else: such a layer has few positions for each unknown.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cocolab.pruning.calibration.moments import Window, cells_under, some_positions
from cocolab.pruning.calibration.objectives import Kronecker, rising
from cocolab.support.progress import checkpoint

MEMORY = 2 * 2**30  # by default
FEW_ROWS = 4096  # positions, which are many for one kernel's unknowns


def is_too_wide(shape: torch.Size, memory: int, *, places: bool) -> bool:
    """Whether a full fit needs more: four matrices that are square in a filter's length, or one."""
    return (1 if places else 4) * shape[1:].numel() ** 2 * torch.float32.itemsize > memory


@dataclass(frozen=True)
class KernelMoments:
    """As `Moments`, but with no products of different channels."""

    kernels: Tensor  # groups, taps, taps, channels
    x: Tensor  # groups, 1, columns
    y: Tensor  # groups, filters, 1

    @classmethod
    def of_groups(cls, groups: Sequence["KernelMoments"]) -> "KernelMoments":
        means = zip(*((each.kernels, each.x, each.y) for each in groups), strict=True)
        return cls(*map(torch.cat, means))

    @property
    def squares(self) -> Tensor:
        return self.kernels.diagonal(dim1=1, dim2=2).flatten(1)[:, None]

    def with_targets_less(self, bias: Tensor) -> "KernelMoments":
        return replace(self, y=self.y - bias.reshape(self.y.shape))

    def about_zero(self) -> "KernelMoments":
        return replace(self, x=self.x * 0, y=self.y * 0)


def kernel_moments(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window
) -> KernelMoments:
    """The moments over positions chosen at random. The batches may differ in shape."""
    chosen = list(some_positions([(len(y), *y.shape[2:]) for y in targets], FEW_ROWS))
    patches = (cells_under(x, window, *where) for x, where in zip(inputs, chosen, strict=True))
    kernels, x = means_of_cells(patches)
    y = torch.cat([y[n, :, i, j] for y, (n, i, j) in zip(targets, chosen, strict=True)]).mean(dim=0)
    groups = window.groups
    kernels = kernels.unflatten(2, (groups, -1)).movedim(2, 0)
    return KernelMoments(kernels, x.T.reshape(groups, 1, -1), y.view(groups, -1, 1))


def means_of_cells(patches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """From batches of (tap, position, channel), means of products of taps, and of the taps."""
    products = sums = torch.zeros((), dtype=torch.float32)
    count = 0
    for cells in patches:
        checkpoint()
        products = products + torch.einsum("ipc,jpc->ijc", cells, cells)
        sums, count = sums + cells.sum(dim=1), count + cells.shape[1]
    return products / count, sums / count


class WithinKernels:
    """The `Objective` of such a layer: the error of each kernel by itself, against the dense one.

    Where a kernel is one weight, the first mask is the best and nothing is left to refit.
    """

    together: tuple[int, ...] = (2,)

    def __init__(self, moments: KernelMoments, scale: Tensor, start: Tensor) -> None:
        self._start, self._taps = start, moments.kernels.shape[1]
        x, scale = (each[:, 0].unflatten(1, (-1, self._taps, 1)) for each in (moments.x, scale))
        self._identity = torch.eye(self._taps, dtype=x.dtype)
        centred = moments.kernels.movedim(3, 1) - x * x.mT
        self._blocks = centred / scale / scale.mT + Kronecker.RIDGE * self._identity

    def penalties(self, rounds: int) -> Sequence[float]:
        return rising(*Kronecker.PENALTIES, 2 * self.polish_steps(rounds))

    def polish_steps(self, rounds: int) -> int:
        return rounds if self._taps > 1 else 0

    def pursuit(self) -> Callable[[Tensor, float], Tensor]:
        def best_near(anchor: Tensor, penalty: float) -> Tensor:
            pull = penalty * torch.linalg.inv(self._blocks + penalty * self._identity)
            return self._start + self._times(anchor - self._start, pull)

        return best_near

    def downhill(self, weight: Tensor) -> Tensor:
        return self.curved(self._start - weight)

    def curved(self, direction: Tensor) -> Tensor:
        return self._times(direction, self._blocks)

    def preconditioned(self, residual: Tensor) -> Tensor:
        return residual

    def _times(self, weight: Tensor, blocks: Tensor) -> Tensor:
        kernels = weight.unflatten(2, (-1, self._taps))
        return torch.einsum("gfci,gcij->gfcj", kernels, blocks).flatten(2)
