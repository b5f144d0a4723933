"""What a layer has read, and whether the same layer after the compiler's passes reads the same.

The passes leave most layers' inputs as they were, or only drop channels or tokens. Where a few
batches show that, the others need not run again.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# Rounding the weights of all earlier layers moves each channel's peaks by up to half of this.
_ALIKE = 0.1


class Pile:
    """Rows in one tensor. Small ones that outlive large ones would riddle the heap with holes."""

    def __init__(self) -> None:
        self._room, self._count = torch.zeros(0), 0

    def __len__(self) -> int:
        return self._count

    @property
    def rows(self) -> Tensor:
        return self._room[: self._count]

    def add(self, rows: Tensor) -> None:
        count = self._count + len(rows)
        if count > len(self._room):
            kept, self._room = self.rows, rows.new_empty(max(count, 2 * len(self)), *rows.shape[1:])
            self._room[: len(kept)] = kept.view(len(kept), *rows.shape[1:])
        self._room[self._count : count], self._count = rows, count

    def clear(self) -> None:
        self._count = 0


@dataclass
class Reading:
    """What one call of a layer has read."""

    ends: Pile = field(default_factory=Pile)  # for each batch, each channel's least and greatest
    windows: Pile = field(default_factory=Pile)  # what a few of its outputs read
    size: int = 0  # of its input in the last batch

    def add(self, ends: Tensor, size: int) -> None:
        self.ends.add(ends)
        self.size = size

    def go_on_with(self, whole: "Reading") -> None:
        """Take the later batches from a reading of all the data, and its windows if they fit."""
        self.ends.add(whole.ends.rows[len(self.ends) :])
        if whole.size == self.size and whole.windows.rows.shape[1:] == self.windows.rows.shape[1:]:
            self.windows = whole.windows


class Rescaled(NamedTuple):
    """A reading, with the gain of each channel. That is zero for one that the layer ignores."""

    reading: Reading
    gains: Tensor

    def starts_with(self, first: "Rescaled") -> bool:
        """Whether its first batches have the same ends, or with fewer channels the same peaks."""
        count = len(first.reading.ends)
        if len(self.gains) == len(first.gains):
            own, other = (each.reading.ends.rows[:count] * first.gains for each in (self, first))
            if first.reading.size < self.reading.size:  # tokens that nothing reads were cropped
                own = other.clamp(own[:, :1], own[:, 1:])
            return bool((own - other).norm() <= _ALIKE * other.norm())
        own, other = (each.varying_ends()[:count].abs().amax(dim=(1, 2)) for each in (self, first))
        return bool((own - other).abs().median() <= _ALIKE / 2 * other.median())

    def varying_ends(self) -> Tensor:
        """Rescale the ends, with zeros for a constant channel, which the passes may drop."""
        ends = self.reading.ends.rows
        return ends * self.gains * (ends != ends[0, 0]).any(dim=(0, 1))


Readings = dict[str, list[Rescaled]]  # by the layer's name, for each of its calls
