"""Runs a graph on the data, and samples what its layers read."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cocolab.compiler.calibration.samples import Inputs
from cocolab.compiler.variants import Types
from cocolab.errors import InputError
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.interpreter import interpret
from cocolab.graph.operators import run_checked, windows_of
from cocolab.graph.windows import Window

ROWS = 512  # pixels or tokens, on which a layer is compared with float32
_HEADROOM = 1.0


def types_of(inputs: Inputs) -> Types:
    return tuple(map(TensorType.of, inputs.values()))


def run(graph: Graph, inputs: Inputs) -> Iterator[tuple[Node, list[Any], Any]]:
    """Run the graph through torch, and give each node with its operands and its result."""
    return interpret(graph, converted(graph, inputs), run_checked)


def converted(graph: Graph, inputs: Inputs) -> Inputs:
    """Give the inputs the graph's types, since halves are computed in float32."""
    kinds = zip(graph.inputs, graph.input_types, strict=True)
    return {each.name: inputs[each.name].to(kind.dtype) for each, kind in kinds}


@dataclass
class Seen:
    """What a layer has read, with an entry for each time."""

    ends: list[Tensor] = field(default_factory=list)  # each channel's least and greatest value
    windows: list[Tensor] = field(default_factory=list)  # what a few of its outputs read


def as_pictures(node: Node, x: Tensor) -> Tensor:
    """Take the rows of a linear layer's input, or of its weight, for pictures of one pixel."""
    return x.reshape(-1, x.shape[-1], 1, 1) if node.op == "linear" else x


def ends_of(node: Node, pictures: Tensor) -> Tensor:
    """Find each channel's least and greatest value, as two rows."""
    ends = torch.stack([pictures.amin(dim=(0, 2, 3)), pictures.amax(dim=(0, 2, 3))])
    if not ends.isfinite().all():
        raise InputError(
            f"On the data, the input of layer {node.label!r} holds NaN or infinity, so it has no "
            "range for int8. Give data like that which the network will meet."
        )
    return ends


def with_headroom(ends: Sequence[Tensor]) -> Tensor:
    """Estimate each channel's ends on new data, from its ends in each batch.

    Peaks are what a network responds to, so to clip them costs far more than a wider step does. A
    channel gets more room the more its peaks vary, and none if they meet a bound, as ReLU6's do.
    """
    outwards = torch.tensor([[-1.0], [1.0]])
    peaks = (torch.stack(list(ends)) * outwards).clamp(min=0).sort(dim=0).values
    usual, high, highest = (peaks[round(share * (len(peaks) - 1))] for share in (0.5, 0.9, 1))
    return (highest + _HEADROOM * (highest - high).minimum(high - usual)) * outwards


def some(count: int, most: int, chance: random.Random) -> Tensor:
    return torch.tensor(chance.sample(range(count), min(count, most)), dtype=torch.int64)


def some_windows(node: Node, x: Tensor, weight: Tensor, most: int, chance: random.Random) -> Tensor:
    """Gather what a few of a layer's outputs read, as `[output, channel, row, column]`."""
    down, across = windows_of(node, weight.shape) if node.op == "conv2d" else (Window(),) * 2
    if any(padding := (across.before, across.after, down.before, down.after)):
        x = functional.pad(x, padding)
    for axis, window in enumerate((down, across), start=2):
        x = x.unfold(axis, window.reach, window.stride)[..., :: window.dilation]
    places = len(x), *x.shape[2:4]
    sample, row, col = np.unravel_index(some(math.prod(places), most, chance).numpy(), places)
    return x[sample, :, row, col]


def middles(windows: Tensor) -> Tensor:
    """Take the middle pixel of each window."""
    row, col = (side // 2 for side in windows.shape[2:])
    return windows[:, :, row, col, None, None]


def products(windows: Tensor, weight: Tensor) -> Tensor:
    """Multiply windows by a convolution's weight, in its groups, to give `[window, filter]`."""
    rows = windows.reshape(len(windows), -1, weight[0].numel()).transpose(0, 1)
    filters = weight.reshape(len(rows), -1, rows.shape[2])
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
