"""Convolutions, plain and transposed."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.calls.references.registry import along, ints, reference
from cocolab.graph.calls.references.shapes import padded
from cocolab.graph.calls.references.sliding import AutoPad, Sliding, halves

AS_THE_WEIGHT = ("kernel_shape",)


def for_rank(name: str, x: Tensor) -> Callable[..., Tensor]:
    """torch's function for as many spatial dimensions as `x` has, such as `conv2d`."""
    if not 3 <= x.dim() <= 5:
        raise InputError(f"{x.dim() - 2} spatial dimensions are not supported, only 1 to 3.")
    return getattr(F, f"{name}{x.dim() - 2}d")


@reference("Conv", ignores=AS_THE_WEIGHT)
def conv(
    x: Tensor,
    w: Tensor,
    auto_pad: AutoPad,
    group: int,
    b: Tensor | None = None,
    **window: list[int],
) -> Tensor:
    convolve = for_rank("conv", x)
    sliding = Sliding.of(w.shape[2:], **window).over(x.shape[2:], auto_pad)
    if sliding.symmetric is None:
        x = padded(x, sliding.margins)
    return convolve(x, w, b, sliding.strides, sliding.symmetric or 0, sliding.dilations, group)


@reference("ConvTranspose", ignores=AS_THE_WEIGHT)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    auto_pad: AutoPad,
    group: int,
    b: Tensor | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **window: list[int],
) -> Tensor:
    convolve, sides = for_rank("conv_transpose", x), x.shape[2:]
    sliding = Sliding.of(w.shape[2:], **window)
    extras, strides = output_padding or [0] * len(sides), sliding.strides

    cuts = []  # what to take off each end of the unpadded result
    for axis, (before, after) in enumerate(sliding.margins):
        if output_shape or auto_pad.startswith("SAME"):
            full = (sides[axis] - 1) * strides[axis] + sliding.spans[axis] + extras[axis]
            same = min(sides[axis] * strides[axis], full)
            excess = full - (output_shape[axis - len(sides)] if output_shape else same)
            before, _ = halves(max(excess, 0), larger_last=auto_pad == "SAME_UPPER")
            after = excess - before
        cuts.append((before, after - extras[axis]))

    befores, added = [before for before, _ in cuts], [before - after for before, after in cuts]
    if all(0 <= extra < stride for extra, stride in zip(added, strides, strict=True)):
        return convolve(x, w, b, strides, befores, added, group, sliding.dilations)
    result = convolve(x, w, None, strides, 0, 0, group, sliding.dilations)
    result = padded(result, [(-before, -after) for before, after in cuts])
    return result if b is None else result + along(b, 1, x.dim())


@reference("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    activation: Literal["none", "silu", "swish"],
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    history = (weight.shape[2] - 1) * dilation
    whole = padded(x, [(history, 0)]) if past_state is None else torch.cat([past_state, x], 2)
    y = F.conv1d(whole, weight, bias, dilation=dilation, groups=len(weight)) if x.numel() else x
    return y if activation == "none" else F.silu(y), whole[:, :, x.shape[2] :]


@reference("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    **window: list[int],
) -> Tensor:
    sliding, sides = Sliding.of(ints(block_shape), **window), ints(image_shape)
    full = [side + sum(margin) for side, margin in zip(sides, sliding.margins, strict=True)]
    # Slide the window over the cells' own numbers, to learn where each column's entries belong.
    image = x.new_zeros(full)
    cells = sliding.unfolded(torch.arange(image.numel()).reshape(full))
    cells = cells.reshape(x.shape[2], -1).T.reshape(-1)
    columns = x.reshape(len(x), -1, len(cells))
    sums = x.new_zeros(*columns.shape[:2], image.numel()).index_add(2, cells, columns)
    return padded(sums.unflatten(2, full), [(-before, -after) for before, after in sliding.margins])
