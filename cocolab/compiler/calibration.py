"""Runs data through a network, and chooses for each layer the range that rounds it best."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cocolab.compiler.flags import Flags
from cocolab.compiler.ranges import Range, Ranges, Site, calls_by_site
from cocolab.compiler.samples import input_ranges, inputs_from
from cocolab.compiler.stages import optimise
from cocolab.compiler.variants import Types, Variants
from cocolab.errors import InputError
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.operators import run_checked
from cocolab.progress import track
from cocolab.storage.integers import LARGEST_ACTIVATION, LARGEST_WEIGHT

_BINS = 2**16  # one for each value of a float's upper half, so the range need not be known first
_SHARES = np.geomspace(1, 1 / 64, 97)  # of the farthest value, that are tried as a range's end


@dataclass
class _Seen:
    """What has gone into one call of a layer."""

    lost: Tensor  # by rounding the weights: `[group, filter, channel and tap]`
    taps: tuple[int, ...]
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    means: list[Tensor] = field(default_factory=list)  # of what each tap reads, in each batch

    def add(self, node: Node, x: Tensor) -> None:
        self.counts += _histogram(node, x)
        self.means.append(_mean_of_each_tap(node, x, self.taps))

    def shifts(self) -> tuple[float, ...]:
        """Bias correction: inputs seldom average zero, so neither do the weights' errors."""
        means = torch.stack(self.means).mean(dim=0).view(len(self.lost), 1, -1)
        return tuple((self.lost * means).sum(dim=2).flatten().tolist())


def calibrate(variants: Variants, example: Types, flags: Flags, data: Any) -> Ranges:
    given = inputs_from(data, variants.traces[0], example)
    calls: dict[tuple[Site, int], _Seen] = {}

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Graph, dict[str, _Seen]]:
        bound, watched = variants.bind(types), {}
        graph, exact = optimise(bound, flags), optimise(bound, replace(flags, precision="float32"))
        for site, nodes in calls_by_site(graph).items():
            for turn, node in enumerate(nodes):
                if (site, turn) not in calls:
                    taps = graph.constants[node.inputs[1]].shape[2:]
                    calls[site, turn] = _Seen(_lost_by_rounding(node, graph, exact), taps)
                watched[node.name] = calls[site, turn]
        return graph, watched

    for inputs in track(given, "Calibrating"):
        graph, watched = prepared(tuple(map(TensorType.of, inputs.values())))
        for node, operands in _run(graph, inputs):
            if node.name in watched and operands[0].numel():
                watched[node.name].add(node, operands[0])
    layers = tuple(
        Range(site, *best_range(seen.counts), seen.shifts())
        for (site, _), seen in calls.items()
        if seen.means
    )
    return Ranges(layers, tuple(input_ranges(given)))


def _lost_by_rounding(node: Node, graph: Graph, exact: Graph) -> Tensor:
    """Nothing, where rounding led the simplifier another way and the layer has no twin."""
    weight = graph.constants[node.inputs[1]]
    lost = torch.zeros_like(weight)
    for twin in exact.nodes:
        if (twin.name, twin.op) == (node.name, node.op):
            before = exact.constants.get(twin.inputs[1], weight)
            step = weight.abs().max().item() / LARGEST_WEIGHT
            if before.shape == weight.shape and torch.allclose(before, weight, rtol=0, atol=step):
                lost = before - weight
    groups = node.attrs.get("groups", 1)
    return lost.reshape(groups, len(weight) // groups, -1)


def _mean_of_each_tap(node: Node, x: Tensor, taps: tuple[int, ...]) -> Tensor:
    """Padding counts: on a small picture, it is most of what the outer taps read."""
    if node.op != "conv2d":
        return x.reshape(-1, x.shape[-1]).mean(dim=0)
    top, left, bottom, right = node.attrs["padding"]
    picture = functional.pad(x.mean(dim=0), (left, right, top, bottom))
    read = functional.unfold(picture, taps, node.attrs["dilation"], stride=node.attrs["stride"])
    return read.mean(dim=1)


def best_range(counts: np.ndarray) -> tuple[float, float]:
    """With the least squared error: a wider range clips less, and a narrower rounds finer."""
    bins = np.flatnonzero(counts)
    # A bin is known by its outer edge, so that the widest range clips nothing.
    values = (bins.astype(np.uint32) << 16 | 0xFFFF).view(np.float32).astype(np.float64)
    seen = counts[bins] * (bins % (_BINS // 2) > 0)  # zero is a level, and has no error

    def ends_and_errors(sign: int) -> tuple[np.ndarray, np.ndarray]:
        ends = _SHARES * (sign * values[seen > 0]).max(initial=0)
        return ends, (np.maximum(sign * values - ends[:, None], 0) ** 2 * seen).sum(axis=1)

    (below, clipped_below), (above, clipped_above) = ends_and_errors(-1), ends_and_errors(1)
    rounding = seen.sum() * (np.add.outer(below, above) / LARGEST_ACTIVATION) ** 2 / 12
    errors = rounding + np.add.outer(clipped_below, clipped_above)
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(below[low]), float(above[high])


def _histogram(node: Node, values: Tensor) -> np.ndarray:
    upper_halves = values.contiguous().numpy().ravel().view(np.uint16)[1::2]
    counts = np.bincount(upper_halves, minlength=_BINS)
    if counts.reshape(2, -1)[:, 0x7F80:].any():
        raise InputError(
            f"On the data, the input of layer {node.label!r} holds NaN or infinity, so it has no "
            "range for int8. Give data like that which the network will meet."
        )
    return counts


def _run(graph: Graph, inputs: Mapping[str, Tensor]) -> Iterator[tuple[Node, list[Any]]]:
    """Through torch. Gives each node and its operands."""
    kinds = zip(graph.inputs, graph.input_types, strict=True)  # halves are computed in float32
    values = graph.constants | {each.name: inputs[each.name].to(kind.dtype) for each, kind in kinds}
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    for node in graph.nodes:
        operands = [values[name] for name in node.inputs]
        yield node, operands
        values[node.name] = run_checked(node, operands)
        for name in {name for name in node.inputs if last_reader[name] is node}:
            del values[name]
