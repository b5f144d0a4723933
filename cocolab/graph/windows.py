"""The geometry that convolution and pooling share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.sizes import smaller

Pair = tuple[int, int]
Padding = tuple[int, int, int, int]  # top, left, bottom, right


@dataclass(frozen=True)
class Window:
    """A window that slides along one axis of a picture."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """Cells from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def unpadded(self) -> "Window":
        """The same window without its padding.

        Padding is in the tables that a kernel is given, so its code does not depend on it.
        """
        return Window(self.taps, self.stride, self.dilation)

    def positions(self, size: Any, *, ceil_mode: bool = False) -> Any:
        """How many outputs an axis of `size` cells gives. Not positive if the window is too big."""
        room = size + self.before + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        # A window may not start in the padding at the end.
        return smaller(count, (size + self.before - 1) // self.stride + 1)

    def span(self, outputs: int) -> int:
        """Cells that a run of neighbouring outputs covers."""
        return (outputs - 1) * self.stride + self.reach


class Spans(NamedTuple):
    """Along one axis, output i takes `range(start[i], stop[i], step)`. A mean has `divisor[i]`."""

    start: np.ndarray
    stop: np.ndarray
    divisor: np.ndarray
    step: int = 1

    @classmethod
    def adaptive(cls, size: int, outputs: int) -> "Spans":
        edges = np.arange(outputs + 1) * size
        start, stop = edges[:-1] // outputs, -(-edges[1:] // outputs)
        return cls(start, stop, stop - start)

    @classmethod
    def sliding(cls, size: int, outputs: int, window: Window, *, count_padding: bool) -> "Spans":
        first, step = np.arange(outputs) * window.stride - window.before, window.dilation
        last = np.minimum(first + window.reach, size + window.after)
        padded = cls(first, last, first, step)
        inside = padded._replace(start=np.maximum(first, first % step), stop=last.clip(max=size))
        return inside._replace(divisor=(padded if count_padding else inside).counts)

    @property
    def counts(self) -> np.ndarray:
        return (-((self.start - self.stop) // self.step)).clip(0)


def windows(taps: Pair, stride: Pair, dilation: Pair, padding: Padding) -> tuple[Window, Window]:
    """The window down the rows, and the one across the columns."""
    top, left, bottom, right = padding
    return (
        Window(taps[0], stride[0], dilation[0], top, bottom),
        Window(taps[1], stride[1], dilation[1], left, right),
    )
