"""The sums that a least-squares fit of one layer needs, gathered with as few FLOPs as will do.

A layer is a matrix product Y = X W', where a row of X is the patch of input under one output
position. The fit needs only X'X and Y'X, whose sizes do not grow with the data.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, product

import torch
from torch import Tensor, nn
from torch.nn import functional

# Narrower strips of a symmetric product waste fewer FLOPs, but multiply more slowly.
STRIP = 256


@dataclass(frozen=True)
class Window:
    """How a convolution slides over its input."""

    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def pad(self, inputs: Tensor) -> Tensor:
        top, left, bottom, right = self.padding
        return functional.pad(inputs, (left, right, top, bottom)) if any(self.padding) else inputs


@dataclass(frozen=True)
class Moments:
    """Means over the rows of X and Y. The first axis of each is the convolution's group."""

    rows: int
    xx: Tensor  # groups, columns, columns
    yx: Tensor  # groups, filters, columns
    x: Tensor  # groups, 1, columns
    y: Tensor  # groups, filters, 1

    def with_targets_less(self, bias: Tensor) -> "Moments":
        bias = bias.reshape(self.y.shape)
        return replace(self, yx=self.yx - bias @ self.x, y=self.y - bias)


def moments(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window, rows: int
) -> Moments:
    """The moments of batches of one shape, over at least `rows` output positions or all."""
    positions = len(targets) * targets[0][:, 0].numel()
    overlapping = window.stride == (1, 1) and window.size != (1, 1) and window.groups == 1
    # Overlap makes a position about three times cheaper, but only if all of them are taken.
    if overlapping and positions <= 3 * rows:
        return _at_every_position(inputs, targets, window)
    return _at_some_positions(
        inputs, targets, window, math.ceil(min(rows, positions) / len(inputs))
    )


def _at_some_positions(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window, rows_per_batch: int
) -> Moments:
    samples, filters, height, width = targets[0].shape
    groups, columns = window.groups, inputs[0].shape[1] // window.groups * math.prod(window.size)
    xx, yx = torch.zeros(groups, columns, columns), torch.zeros(groups, filters // groups, columns)
    x_sum, y_sum = torch.zeros(groups, 1, columns), torch.zeros(groups, filters // groups, 1)

    generator = torch.Generator().manual_seed(0)
    for batch, target in zip(inputs, targets, strict=True):
        chosen = torch.randperm(samples * height * width, generator=generator)[:rows_per_batch]
        sample, row, column = chosen // (height * width), chosen // width % height, chosen % width
        x = _patches(batch, window, sample, row, column).unflatten(1, (groups, -1)).transpose(0, 1)
        y = target[sample, :, row, column].T.unflatten(0, (groups, -1))
        _add_gram(xx, x)
        yx.baddbmm_(y, x)
        x_sum += x.sum(dim=1, keepdim=True)
        y_sum += y.sum(dim=2, keepdim=True)
    rows = rows_per_batch * len(inputs)
    return Moments(rows, _mirrored(xx).div_(rows), yx / rows, x_sum / rows, y_sum / rows)


def _patches(inputs: Tensor, window: Window, sample: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """The rows of X under the given output positions, ordered as a flattened filter is."""
    height, width = inputs.shape[2:]
    taps = []
    for down, across in product(*map(range, window.size)):
        y = row * window.stride[0] + down * window.dilation[0] - window.padding[0]
        x = column * window.stride[1] + across * window.dilation[1] - window.padding[1]
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        taps.append(inputs[sample, :, y * inside, x * inside] * inside[:, None])
    return torch.stack(taps, dim=2).flatten(1)


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Add the upper triangle of X'X to `total`. The lower half would only repeat the work."""
    for start in range(0, x.shape[2], STRIP):
        strip = slice(start, start + STRIP)
        total[:, strip, start:] += x[..., strip].mT @ x[..., start:]


def _mirrored(upper: Tensor) -> Tensor:
    return upper.triu() + upper.triu(1).mT


def _at_every_position(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window
) -> Moments:
    samples, _, height, width = targets[0].shape
    rows = len(targets) * samples * height * width

    def weight_gradient(x: Tensor, y: Tensor) -> Tensor:
        shape = y.shape[1], x.shape[1], *window.size
        return nn.grad.conv2d_weight(window.pad(x), shape, y, dilation=window.dilation)

    # Y'X is what back-propagation computes for a weight, and X's sum is the same with Y all ones.
    yx = reduce(Tensor.add_, map(weight_gradient, inputs, targets)).flatten(1)
    pixels = torch.cat([batch.permute(2, 3, 0, 1) for batch in inputs], dim=2).contiguous()
    summed = pixels.sum(dim=2).permute(2, 0, 1)[None]
    x_sum = weight_gradient(summed, torch.ones(1, 1, height, width)).flatten(1)
    y_sum = reduce(Tensor.add_, (target.sum(dim=(0, 2, 3)) for target in targets))[:, None]
    xx = _overlapping_gram(pixels, window, height, width)
    return Moments(rows, *(total[None].div_(rows) for total in (xx, yx, x_sum, y_sum)))


def _overlapping_gram(pixels: Tensor, window: Window, height: int, width: int) -> Tensor:
    """X'X over every position at stride 1, without forming X. `pixels` is (H, W, N, C).

    The block for two taps sums products of pixels that lie as far apart as the taps do. A 3x3
    kernel has 81 pairs of taps, but only 13 such shifts up to sign. Pairs with one shift differ
    only in which border pixels they reach, so each region of the picture is multiplied once.
    """
    channels, (tall, wide) = pixels.shape[3], window.size
    blocks = torch.zeros(tall, wide, tall, wide, channels, channels)
    for down, across in product(range(tall), range(1 - wide, wide)):
        if (down, across) < (0, 0):
            continue
        for (rows, shifted_rows, ys), (columns, shifted_columns, xs) in product(
            _regions(window, 0, down, pixels.shape[0], height),
            _regions(window, 1, across, pixels.shape[1], width),
        ):
            block = torch.zeros(channels, channels)
            here, there = pixels[rows, columns], pixels[shifted_rows, shifted_columns]
            for line, shifted_line in zip(here, there, strict=True):
                block.addmm_(line.flatten(0, 1).T, shifted_line.flatten(0, 1))
            for y, x in product(ys, xs):
                blocks[y, x, y + down, x + across] += block
                if down or across:
                    blocks[y + down, x + across, y, x] += block.T
    return blocks.permute(4, 0, 1, 5, 2, 3).reshape(channels * tall * wide, -1)


def _regions(
    window: Window, axis: int, shift: int, length: int, outputs: int
) -> Iterator[tuple[slice, slice, list[int]]]:
    """Along one axis: runs of pixels, those `shift` taps further on, and the taps that see them."""
    size, dilation, padding = window.size[axis], window.dilation[axis], window.padding[axis]
    distance = shift * dilation

    def taps_over(pixel: int) -> list[int]:
        paired = (tap for tap in range(size) if 0 <= tap + shift < size)
        return [tap for tap in paired if 0 <= pixel + padding - tap * dilation < outputs]

    for taps, run in groupby(range(max(0, -distance), min(length, length - distance)), taps_over):
        pixels = list(run)
        start, stop = pixels[0], pixels[-1] + 1
        if taps:
            yield slice(start, stop), slice(start + distance, stop + distance), taps
