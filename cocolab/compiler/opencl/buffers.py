"""Where a tensor lies on the device.

A picture that a convolution pads is written inside a margin of zeros, which nothing ever writes
to. So the convolution's inner loop checks no bounds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cocolab.graph.node import Shape
from cocolab.graph.windows import Padding

NO_MARGIN: Padding = (0, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for one tensor, in the order of its axes."""

    shape: Shape
    margin: Padding = NO_MARGIN  # around each plane of a picture

    @property
    def framed_shape(self) -> Shape:
        if self.margin == NO_MARGIN:
            return self.shape
        (*planes, height, width), (top, left, bottom, right) = self.shape, self.margin
        return (*planes, top + height + bottom, left + width + right)

    @property
    def size(self) -> int:
        return math.prod(self.framed_shape)

    @property
    def form(self) -> object:
        """What buffers must have in common to share memory.

        Buffers of one form may take turns in the same memory, as their margins coincide.
        """
        return self.size if self.margin == NO_MARGIN else (self.shape, self.margin)

    @property
    def place(self) -> "Place":
        sides, (top, left, _, _) = self.framed_shape, self.margin
        strides = tuple(math.prod(sides[axis + 1 :]) for axis in range(len(sides)))
        return Place(self, top * sides[-1] + left if sides else 0, self.shape, strides)


@dataclass(frozen=True)
class Place:
    """A view of a buffer, in elements."""

    buffer: Buffer
    start: int
    shape: Shape
    strides: tuple[int, ...]

    @property
    def is_whole(self) -> bool:
        return self == self.buffer.place

    def has_margin(self, padding: Padding) -> bool:
        margin = self.buffer.margin if self.is_whole else NO_MARGIN
        return all(has >= wanted for has, wanted in zip(margin, padding, strict=True))

    def viewed(self, view: Callable[..., Tensor], *arguments: object) -> "Place":
        """Apply one of torch's views, which works out the strides on a tensor without data."""
        empty = torch.empty(self.buffer.size, device="meta")
        seen = view(empty.as_strided(self.shape, self.strides, self.start), *arguments)
        return Place(self.buffer, int(seen.storage_offset()), tuple(seen.shape), seen.stride())

    def within(self, memory: np.ndarray) -> np.ndarray:
        """This view of a copy of the buffer."""
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.ndarray(self.shape, memory.dtype, memory, self.start * memory.itemsize, strides)

    def arguments(self, name: str) -> dict[str, int]:
        """The arguments with which a kernel finds the rows of a picture."""
        sample, plane, row, _ = self.strides
        parts = {"start": self.start, "sample": sample, "plane": plane, "row": row}
        return {f"{name}_{part}": value for part, value in parts.items()}
