"""The sums that a least-squares fit of one layer needs, gathered with as few FLOPs as will do.

A layer is a matrix product Y = X W', where a row of X is the patch of input under one output
position. The fit needs only X'X and Y'X, whose sizes do not grow with the data.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, groupby

import torch
from torch import Tensor

from cocolab.support.products import product
from cocolab.support.progress import checkpoint

# Narrower strips of a symmetric product waste fewer FLOPs, but multiply more slowly.
STRIP = 256
# A fit looks at this many output positions for each weight of a filter, if there are so many.
ROWS_PER_UNKNOWN = 16
LEAST_ROWS = 20_000


@dataclass(frozen=True)
class Window:
    """How a convolution slides over its input."""

    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


@dataclass(frozen=True)
class Moments:
    """Means over the rows of X and Y. The first axis of each is the convolution's group."""

    positions: int  # how many rows there were to choose from
    xx: Tensor  # groups, columns, columns
    yx: Tensor  # groups, filters, columns
    x: Tensor  # groups, 1, columns
    y: Tensor  # groups, filters, 1
    y_variance: Tensor  # likewise

    @classmethod
    def of_groups(cls, groups: Sequence["Moments"]) -> "Moments":
        """Joins the moments of a weight whose groups of filters have inputs of their own."""
        means = zip(
            *((each.xx, each.yx, each.x, each.y, each.y_variance) for each in groups), strict=True
        )
        return cls(min(each.positions for each in groups), *map(torch.cat, means))

    @property
    def squares(self) -> Tensor:
        """The diagonal of X'X, shaped as `x` is."""
        return self.xx.diagonal(dim1=1, dim2=2)[:, None]

    def with_targets_less(self, bias: Tensor) -> "Moments":
        bias = bias.reshape(self.y.shape)
        return replace(self, yx=self.yx - bias @ self.x, y=self.y - bias)

    def about_zero(self) -> "Moments":
        """The moments for a fit with no constant term, which takes all means to be zero."""
        spread = self.y_variance + self.y.square()
        return replace(self, x=self.x * 0, y=self.y * 0, y_variance=spread)


def rows_to_fit(weight: Tensor) -> int:
    """How many output positions a fit of this weight should look at."""
    return max(LEAST_ROWS, ROWS_PER_UNKNOWN * weight[0].numel())


def moments(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window, rows: int
) -> Moments:
    """The moments of batches of one shape, over at least `rows` output positions or all."""
    positions = len(targets) * targets[0][:, 0].numel()
    overlapping = window.stride == (1, 1) and window.size != (1, 1) and window.groups == 1
    # Overlap makes a position about three times cheaper, but only if all of them are taken.
    if overlapping and positions <= 3 * rows:
        return _at_every_position(inputs, targets, window)
    return sampled_moments(inputs, targets, window, rows)


def sampled_moments(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window, rows: int
) -> Moments:
    """The moments over about `rows` positions chosen at random. The batches may differ in shape."""
    positions, filters = sum(target[:, 0].numel() for target in targets), targets[0].shape[1]
    groups, columns = window.groups, inputs[0].shape[1] // window.groups * math.prod(window.size)
    zeros = inputs[0].new_zeros
    xx, yx = zeros(groups, columns, columns), zeros(groups, filters // groups, columns)
    x_sum, ys = zeros(groups, 1, columns), []

    chosen = some_positions([(len(target), *target.shape[2:]) for target in targets], rows)
    for batch, target, (sample, row, column) in zip(inputs, targets, chosen, strict=True):
        checkpoint()
        x = as_rows(cells_under(batch, window, sample, row, column), groups)
        y = target[sample, :, row, column].T.unflatten(0, (groups, -1))
        add_gram(xx, x)
        yx += product(y.contiguous(), x)
        x_sum += x.sum(dim=1, keepdim=True)
        ys.append(y)
    y = torch.cat(ys, dim=2)
    means = (total.div_(y.shape[2]) for total in (mirrored(xx), yx, x_sum))
    return _with_targets(positions, *means, y=y)


def weighted_moments(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], shares: Tensor, rows: int
) -> Moments:
    """The moments of a matrix whose batches are whole sequences, with these shares by token."""
    samples = len(targets[0]) // len(shares)
    count = min(len(targets[0]), math.ceil(rows / len(targets)))
    ends, generator = shares.repeat(samples).cumsum(dim=0), torch.Generator().manual_seed(0)
    marks = torch.arange(count) + torch.rand(len(targets), 1, generator=generator).double()
    chosen = torch.searchsorted(ends, marks * (ends[-1] / count), right=True)
    x, y = ([a[n] for a, n in zip(each, chosen, strict=True)] for each in (inputs, targets))
    worth_as_many = round(len(targets) * samples / float(shares.square().sum()))
    return replace(sampled_moments(x, y, Window(), chosen.numel()), positions=worth_as_many)


def some_positions(grids: Sequence[Sequence[int]], rows: int) -> Iterator[Tensor]:
    """Picks about `rows` positions at random, from batches of so many samples, rows and columns.

    For each batch it yields those three coordinates, stacked.
    """
    generator, positions = torch.Generator().manual_seed(0), sum(map(math.prod, grids))
    for samples, height, width in grids:
        here = samples * height * width
        share = math.ceil(min(rows, positions) * here / max(1, positions))
        chosen = torch.randperm(here, generator=generator)[:share]
        yield torch.stack([chosen // (height * width), chosen // width % height, chosen % width])


def cells_under(
    inputs: Tensor, window: Window, sample: Tensor, row: Tensor, column: Tensor
) -> Tensor:
    """The input under the window at the given output positions, as (tap, position, channel)."""
    _, channels, height, width = inputs.shape
    down, across = torch.cartesian_prod(*map(torch.arange, window.size)).T[..., None]
    y = row * window.stride[0] + down * window.dilation[0] - window.padding[0]
    x = column * window.stride[1] + across * window.dilation[1] - window.padding[1]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    pixels = inputs.permute(0, 2, 3, 1)
    if pixels.is_contiguous():  # then whole pixels are copied
        numbers = ((sample * height + y) * width + x) * inside
        cells = (
            pixels.view(-1, channels).index_select(0, numbers.flatten()).view(*y.shape, channels)
        )
    else:
        cells = pixels[sample, y * inside, x * inside]
    return cells if inside.all() else cells.mul_(inside[..., None])


def as_rows(cells: Tensor, groups: int = 1) -> Tensor:
    """Turns cells into X, as (group, position, column). Columns are contiguous, for `add_gram`."""
    taps, positions, channels = cells.shape
    columns = cells.new_empty(channels, taps, positions)
    for start in range(0, positions, STRIP):  # a piece at a time stays in the cache
        piece = slice(start, start + STRIP)
        columns[..., piece] = cells[:, piece].permute(2, 0, 1)
    return columns.view(groups, channels // groups * taps, positions).mT


def add_gram(total: Tensor, x: Tensor) -> None:
    """Add the upper triangle of X'X to `total`. The lower half would only repeat the work."""
    for start in range(0, x.shape[2], STRIP):
        strip = slice(start, start + STRIP)
        total[:, strip, start:] += product(x[..., strip].mT, x[..., start:])


def mirrored(total: Tensor) -> Tensor:
    """Fills in, in place, the part that `add_gram` left out."""
    for stop in range(STRIP, total.shape[2], STRIP):
        total[:, stop:, stop - STRIP : stop] = total[:, stop - STRIP : stop, stop:].mT
    return total


def side_by_side(batches: Sequence[Tensor]) -> Tensor:
    """Joins batches of one shape as (row, column, sample, channel)."""
    return torch.cat([batch.permute(2, 3, 0, 1) for batch in batches], dim=2).contiguous()


def _at_every_position(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], window: Window
) -> Moments:
    """The moments over all positions at stride 1.

    A column of X is then the input, shifted, so X is never formed.
    """
    pixels, outputs = side_by_side(inputs), side_by_side(targets)
    height, width, samples, filters = outputs.shape
    yx = pixels.new_zeros(filters, pixels.shape[3], *window.size)
    x_sum, summed = torch.zeros_like(yx[:1]), pixels.sum(dim=2)
    for y, x in itertools.product(*map(range, window.size)):
        rows, seen_rows = _seen(window, 0, y, pixels.shape[0], height)
        columns, seen_columns = _seen(window, 1, x, pixels.shape[1], width)
        yx[..., y, x] = _product(outputs[rows, columns], pixels[seen_rows, seen_columns])
        x_sum[..., y, x] = summed[seen_rows, seen_columns].sum(dim=(0, 1))

    positions, xx = height * width * samples, overlapping_gram(pixels, window, height, width)
    means = (total.flatten(1)[None].div_(positions) for total in (xx, yx, x_sum))
    return _with_targets(positions, *means, y=outputs.flatten(0, 2).T[None])


def _seen(window: Window, axis: int, tap: int, length: int, outputs: int) -> tuple[slice, slice]:
    """Along one axis: the outputs for which this tap is not on padding, and the pixels under it."""
    offset = tap * window.dilation[axis] - window.padding[axis]
    start = max(0, -offset)
    stop = max(start, min(outputs, length - offset))
    return slice(start, stop), slice(start + offset, stop + offset)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Every channel of one (H, W, N, C) region times every channel of another, summed."""
    checkpoint()
    total = left.new_zeros(left.shape[3], right.shape[3])
    for left_line, right_line in zip(left, right, strict=True):  # a line is contiguous
        total += product(left_line.flatten(0, 1).T, right_line.flatten(0, 1))
    return total


def _with_targets(positions: int, xx: Tensor, yx: Tensor, x: Tensor, *, y: Tensor) -> Moments:
    variance, mean = torch.var_mean(y, dim=2, correction=0, keepdim=True)
    return Moments(positions, xx, yx, x, mean, variance)


def overlapping_gram(pixels: Tensor, window: Window, height: int, width: int) -> Tensor:
    """X'X over every position at stride 1.

    The block for two taps sums products of pixels that lie as far apart as the taps do. A 3x3
    kernel has 81 pairs of taps, but only 13 such shifts up to sign. Pairs with one shift differ
    only in which border pixels they reach, so each region of the picture is multiplied once.
    """
    channels, (tall, wide) = pixels.shape[3], window.size
    total = pixels.new_zeros(channels, tall, wide, tall, wide, channels)
    blocks = total.movedim(0, 4)
    for down, across in itertools.product(range(tall), range(1 - wide, wide)):
        if (down, across) < (0, 0):
            continue
        for (rows, shifted_rows, ys), (columns, shifted_columns, xs) in itertools.product(
            _regions(window, 0, down, pixels.shape[0], height),
            _regions(window, 1, across, pixels.shape[1], width),
        ):
            block = _product(pixels[rows, columns], pixels[shifted_rows, shifted_columns])
            for y, x in itertools.product(ys, xs):
                blocks[y, x, y + down, x + across] += block
    for first, second in combinations(itertools.product(range(tall), range(wide)), 2):
        blocks[second][first] = blocks[first][second].T
    for strip in total.view(channels, tall * wide, -1):  # to a filter's order, with no second copy
        strip.copy_(strip.unflatten(1, (-1, channels)).mT.flatten(1).clone())
    return total.view(channels * tall * wide, -1)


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
