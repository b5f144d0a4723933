"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Margins = list[tuple[int, int]]


@dataclass(frozen=True)
class Sliding:
    """A window's attributes with the gaps filled in. `margins` has (before, after) by axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    margins: Margins

    @classmethod
    def of(
        cls,
        kernel: Sequence[int],
        strides: list[int] | None = None,
        dilations: list[int] | None = None,
        pads: list[int] | None = None,
    ) -> "Sliding":
        rank = len(kernel)
        pads = pads or [0] * 2 * rank
        margins = list(zip(pads[:rank], pads[rank:], strict=True))
        return cls(list(kernel), strides or [1] * rank, dilations or [1] * rank, margins)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def symmetric(self) -> list[int] | None:
        """The padding as torch takes it, if it can be put that way."""
        even = all(before == after >= 0 for before, after in self.margins)
        return [before for before, _ in self.margins] if even else None

    def over(self, sides: Sequence[int], auto_pad: AutoPad) -> "Sliding":
        """With the margins that `auto_pad` asks for on an input of these sides."""
        if auto_pad == "NOTSET":
            return self
        margins = []
        for side, span, stride in zip(sides, self.spans, self.strides, strict=True):
            needed = 0 if auto_pad == "VALID" else (side - 1) // stride * stride + span - side
            margins.append(halves(max(needed, 0), larger_last=auto_pad == "SAME_UPPER"))
        return Sliding(self.kernel, self.strides, self.dilations, margins)

    def overhang(self, sides: Sequence[int]) -> Margins:
        """How far beyond the margins the last window reaches, with `ceil_mode`."""
        overhang = []
        axes = zip(sides, self.spans, self.strides, self.margins, strict=True)
        for side, span, stride, (before, after) in axes:
            room = before + side + after - span
            extra = -room % stride
            starts_inside = room + extra < before + side  # if not, that window is dropped
            overhang.append((0, extra if starts_inside else extra - stride))
        return overhang

    def unfolded(self, x: Tensor) -> Tensor:
        """A view of an already padded tensor as [..., *positions, *kernel]."""
        axes = zip(self.spans, self.strides, self.dilations, strict=True)
        for axis, (span, stride, dilation) in enumerate(axes, x.dim() - len(self.kernel)):
            x = x.unfold(axis, span, stride)[..., ::dilation]
        return x


def halves(total: int, larger_last: bool) -> tuple[int, int]:
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if larger_last else (larger, smaller)
