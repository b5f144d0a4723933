"""Samples what a network's layers read."""

import math
import random

import numpy as np
import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import Graph, Node
from cocolab.graph.operators import windows_of
from cocolab.graph.windows import Window
from cocolab.support.products import product

ROWS = 512  # pixels or tokens, on which a layer is compared with float32
_HEADROOM = 1.0


def as_pictures(node: Node, x: Tensor) -> Tensor:
    """Take the rows of a linear layer's input, or of its weight, for pictures of one pixel."""
    return x.reshape(-1, x.shape[-1], 1, 1) if node.op == "linear" else x


def ends_of(node: Node, pictures: Tensor) -> Tensor:
    """Find each channel's least and greatest value, as `[1, end, channel]`."""
    ends = torch.stack([pictures.amin(dim=(0, 2, 3)), pictures.amax(dim=(0, 2, 3))])
    if not np.isfinite(ends.numpy()).all():
        raise InputError(
            f"On the data, the input of layer {node.label!r} holds NaN or infinity, so it has no "
            "range for int8. Give data like that which the network will meet."
        )
    return ends[None]


def with_headroom(ends: Tensor) -> Tensor:
    """Estimate each channel's ends on new data, from its ends in each batch.

    Peaks are what a network responds to, so to clip them costs far more than a wider step does. A
    channel gets more room the more its peaks vary, and none if they meet a bound, as ReLU6's do.
    """
    outwards = torch.tensor([[-1.0], [1.0]])
    peaks = torch.from_numpy(np.sort((ends * outwards).clamp(min=0).numpy(), axis=0))
    usual, high, highest = (peaks[round(share * (len(peaks) - 1))] for share in (0.5, 0.9, 1))
    return (highest + _HEADROOM * (highest - high).minimum(high - usual)) * outwards


def some(count: int, most: int, chance: random.Random) -> Tensor:
    return torch.tensor(chance.sample(range(count), min(count, most)), dtype=torch.int64)


def some_windows(node: Node, x: Tensor, weight: Tensor, most: int, chance: random.Random) -> Tensor:
    """Gather what a few of a layer's outputs read, as `[output, channel, row, column]`."""
    down, across = windows_of(node, weight.shape) if node.op == "conv2d" else (Window(),) * 2
    counts = len(x), down.positions(x.shape[2]), across.positions(x.shape[3])
    sample, row, col = np.unravel_index(some(math.prod(counts), most, chance).numpy(), counts)
    rows, cols = (
        place[:, None] * each.stride - each.before + each.dilation * np.arange(each.taps)
        for place, each in ((row, down), (col, across))
    )
    rows, cols = rows[:, :, None], cols[:, None, :]
    within = rows % x.shape[2], cols % x.shape[3]
    windows = x.numpy()[sample[:, None, None], :, *within]
    if down.before or down.after or across.before or across.after:
        windows[(rows != within[0]) | (cols != within[1])] = 0
    return torch.from_numpy(windows).permute(0, 3, 1, 2)


def largest_taps(weight: Tensor) -> Tensor:
    """Measure each kernel of a weight by its largest tap, as `[filter, channel]`."""
    taps = weight.flatten(2).abs()
    return taps.amax(dim=2) if taps.shape[2] > 1 else taps[:, :, 0]


def middles(windows: Tensor) -> Tensor:
    """Take the middle pixel of each window."""
    row, col = (side // 2 for side in windows.shape[2:])
    return windows[:, :, row, col, None, None]


def products(windows: Tensor, weight: Tensor) -> Tensor:
    """Multiply windows by a convolution's weight, in its groups, to give `[window, filter]`."""
    rows = windows.reshape(len(windows), -1, weight[0].numel()).transpose(0, 1)
    filters = weight.reshape(len(rows), -1, rows.shape[2])
    if len(rows) == 1:
        return product(rows[0].contiguous(), filters[0].contiguous().T)
    return (rows @ filters.mT).transpose(0, 1).flatten(1)


def sources(graph: Graph) -> dict[str, str]:
    """Name for each value the one that it is rounded with: a max pool commutes with rounding."""
    found = {name: name for name in graph.types}
    for node in graph.nodes:
        if node.op == "max_pool2d":
            found[node.name] = found[node.inputs[0]]
    return found


def residuals(graph: Graph) -> set[str]:
    """Name the sources of all that a residual sum reads."""
    source, found = sources(graph), set[str]()
    for node in graph.nodes:
        is_sum = node.op == "add" and graph.constants.keys().isdisjoint(node.inputs)
        if is_sum or "residual" in node.attrs:
            found.update(source[name] for name in (node.inputs if is_sum else node.inputs[-1:]))
    return found
