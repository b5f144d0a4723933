"""Runs data through a network, and chooses how each layer is rounded to int8, if at all.

A first pass finds the weights that rounding would spoil. A second, with the others rounded, gives
each layer a range: for its input as it is, or else rescaled, or else none.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cocolab.compiler.calibration.comparison import as_in_int8, balancing_gains, is_spoilt
from cocolab.compiler.calibration.samples import Inputs, input_ranges, inputs_from
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import (
    Range,
    Ranges,
    Site,
    calls_by_site,
    magnitude_of,
)
from cocolab.compiler.passes.quantise.weights import (
    Magnitudes,
    weights_to_round,
    with_rounded_weights,
)
from cocolab.compiler.passes.widening import in_float32
from cocolab.compiler.stages import optimise
from cocolab.compiler.variants import Types, Variants
from cocolab.errors import InputError
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.folding import fold_constants
from cocolab.graph.interpreter import interpret
from cocolab.graph.node import leaves_of
from cocolab.graph.operators import WEIGHTED, run_checked, weighted_inputs, weights_of, windows_of
from cocolab.graph.operators.weights import FILTERS, TRANSPOSED_FILTERS
from cocolab.graph.windows import Window
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import FEWEST_CHANNELS, LARGEST_ACTIVATION, LARGEST_WEIGHT
from cocolab.support.progress import checkpoint, track

_BINS = 2**16  # one for each value of a float's upper half, so the range need not be known first
_SHARES = np.geomspace(1, 1 / 64, 97)  # of the farthest value, that are tried as a range's end
_ROWS = 512  # pixels or tokens, on which a layer is compared
# The weights are judged on as many batches as give so many outputs. Each has a share of the rows.
_ENOUGH_OUTPUTS, _FEWEST_BATCHES = 2**27, 16


def calibrate(variants: Variants, example: Types, flags: Flags, data: Any) -> Ranges:
    given = inputs_from(data, variants.traces[0], example)
    exact = _spoilt_weights(variants, flags, given)
    layers = _layer_ranges(variants, flags, Ranges(exact=exact), given)
    return Ranges(layers, tuple(input_ranges(given)), exact)


def _spoilt_weights(variants: Variants, flags: Flags, given: list[Inputs]) -> Magnitudes:
    """Find the weights that rounding spoils, by running each layer with them rounded and not."""

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Graph, dict[str, Tensor], dict[str, float]]:
        bound = in_float32(variants.bind(types), flags)
        trace = bound.general
        folded, rounded = fold_constants(trace, weights=False), with_rounded_weights(trace)
        magnitudes = {n: magnitude_of(folded.constants[n]) for n in weights_to_round(folded)}
        return folded.bind(bound.input_types), rounded.constants, magnitudes

    pairs: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    chance, outputs = random.Random(0), 0
    for inputs in chance.sample(given, len(given)):
        checkpoint()
        graph, rounded, magnitudes = prepared(_types_of(inputs))
        for node, operands, wanted in _run(graph, inputs):
            if weights := tuple(magnitudes[name] for name in node.inputs if name in magnitudes):
                found = run_checked(node, list(map(rounded.get, node.inputs, operands)))
                rows = [_as_rows(node, result) for result in (found, wanted)]
                chosen = _some(len(rows[0]), _ROWS // min(len(given), _FEWEST_BATCHES), chance)
                call = weights, node.op, node.name, rows[0].shape[1]
                pairs[call].append(torch.stack([each[chosen] for each in rows]))
                outputs += rows[0].numel()
        if outputs > _ENOUGH_OUTPUTS:
            break
    spoilt = (
        weights
        for (weights, op, *_), parts in pairs.items()
        if is_spoilt(*torch.cat(parts, dim=1), is_corrected=op in WEIGHTED)
    )
    return tuple(sorted({magnitude for weights in spoilt for magnitude in weights}))


def _as_rows(node: Node, result: Any) -> Tensor:
    """Arrange a layer's outputs as `[row, filter]`. A recurrent layer's states are left out."""
    outputs = leaves_of([result], Tensor)[0]
    weights = weights_of(node)
    if weights and weights.filter_axes in (FILTERS, TRANSPOSED_FILTERS):  # a convolution
        outputs = outputs.movedim(1, -1)
    return outputs.reshape(-1, outputs.shape[-1])


def _some(count: int, most: int, chance: random.Random) -> Tensor:
    return torch.tensor(chance.sample(range(count), min(count, most)), dtype=torch.int64)


@dataclass
class _Call:
    """One call of a layer, and what has gone into it."""

    weight: Tensor
    bias: Tensor
    lost: Tensor  # by rounding the weights: `[group, filter, channel and tap]`
    lost_bias: Tensor  # where a BatchNorm's shift was folded through the rounded weights
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    # For each batch:
    means: list[Tensor] = field(default_factory=list)  # of what each tap reads
    ends: list[Tensor] = field(default_factory=list)  # each channel's least and greatest value
    windows: list[Tensor] = field(default_factory=list)  # what a few of the outputs read

    def add(self, node: Node, x: Tensor, rows: int, chance: random.Random) -> None:
        self.counts += _histogram(node, x)
        self.means.append(_mean_of_each_tap(node, x, self.weight.shape[2:]))
        if self.weight.shape[1] >= FEWEST_CHANNELS:
            pictures = x if node.op == "conv2d" else x.reshape(-1, x.shape[-1], 1, 1)
            self.ends += [pictures.amin(dim=(0, 2, 3)), pictures.amax(dim=(0, 2, 3))]
            windows = (
                windows_of(node, self.weight.shape) if node.op == "conv2d" else (Window(),) * 2
            )
            self.windows.append(_some_windows(pictures, windows, rows, chance))

    def range(self, site: Site) -> Range:
        plain = Range(site, *best_range(self.counts), self._shifts())
        if not self.windows or plain.low == plain.high or not self._is_spoilt_by(plain):
            return plain
        ends = torch.stack(self.ends)
        gains = balancing_gains(self.weight, ends.abs().amax(dim=0))
        low, high = map(float, (ends * gains).aminmax())
        rescaled = Range(site, min(low, 0), max(high, 0), plain.shifts, tuple(gains.tolist()))
        return plain._replace(is_too_coarse=True) if self._is_spoilt_by(rescaled) else rescaled

    def _shifts(self) -> tuple[float, ...]:
        """Work out the bias correction. Inputs seldom average zero, so nor do the errors."""
        means = torch.stack(self.means).mean(dim=0).view(len(self.lost), 1, -1)
        return tuple((self.lost * means).sum(dim=2).flatten().add(self.lost_bias).tolist())

    def _is_spoilt_by(self, tried: Range) -> bool:
        def outputs(x: Tensor, weight: Tensor) -> Tensor:
            return functional.conv2d(x, weight, self.bias, groups=len(self.lost)).flatten(1)

        x = torch.cat(self.windows)
        weight = self.weight.reshape(*self.weight.shape[:2], *x.shape[2:])
        return is_spoilt(outputs(*as_in_int8(x, weight, tried.levels)), outputs(x, weight))


def _layer_ranges(
    variants: Variants, flags: Flags, known: Ranges, given: list[Inputs]
) -> tuple[Range, ...]:
    calls: dict[tuple[Site, int], _Call] = {}

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Graph, dict[str, _Call]]:
        bound, watched = variants.bind(types), {}
        graph = optimise(bound, flags, known)
        exact = optimise(bound, replace(flags, precision="float32"))
        for site, nodes in calls_by_site(graph).items():
            for turn, node in enumerate(nodes):
                if (site, turn) not in calls:
                    lost = _lost_by_rounding(node, graph, exact)
                    calls[site, turn] = _Call(*_constants_of(node, graph), *lost)
                watched[node.name] = calls[site, turn]
        return graph, watched

    chance = random.Random(0)
    for inputs in track(given, "Calibrating"):
        graph, watched = prepared(_types_of(inputs))
        for node, operands, _ in _run(graph, inputs):
            if node.name in watched and operands[0].numel():
                watched[node.name].add(node, operands[0], ceil_div(_ROWS, len(given)), chance)
    return tuple(call.range(site) for (site, _), call in calls.items() if call.means)


def _types_of(inputs: Inputs) -> Types:
    return tuple(map(TensorType.of, inputs.values()))


def _some_windows(
    x: Tensor, windows: tuple[Window, Window], most: int, chance: random.Random
) -> Tensor:
    """Gather what a few outputs of a convolution read, as `[output, channel, row, column]`."""
    down, across = windows
    x = functional.pad(x, (across.before, across.after, down.before, down.after))
    for axis, window in enumerate(windows, start=2):
        x = x.unfold(axis, window.reach, window.stride)[..., :: window.dilation]
    places = len(x), *x.shape[2:4]
    sample, row, col = np.unravel_index(_some(math.prod(places), most, chance).numpy(), places)
    return x[sample, :, row, col]


def _constants_of(node: Node, graph: Graph) -> tuple[Tensor, Tensor]:
    """Return a layer's weight and its bias, which is zeros unless it is a constant."""
    _, name, bias, _ = weighted_inputs(node, node.inputs)
    weight = graph.constants[name]
    return weight, graph.constants.get(bias, weight.new_zeros(len(weight)))


def _lost_by_rounding(node: Node, graph: Graph, exact: Graph) -> tuple[Tensor, Tensor]:
    """Return what weight and bias lack: nothing, if rounding led the simplifier another way."""
    weight, bias = before = _constants_of(node, graph)
    step = weight.abs().max().item() / LARGEST_WEIGHT
    for twin in exact.nodes:
        if (twin.name, twin.op) == (node.name, node.op) and twin.inputs[1] in exact.constants:
            own = _constants_of(twin, exact)
            if own[0].shape == weight.shape and torch.allclose(own[0], weight, rtol=0, atol=step):
                before = own
    groups = node.attrs.get("groups", 1)
    return (before[0] - weight).reshape(groups, len(weight) // groups, -1), before[1] - bias


def _mean_of_each_tap(node: Node, x: Tensor, taps: tuple[int, ...]) -> Tensor:
    """Average what each tap reads, with the padding: on a small picture, that is most of it."""
    if node.op != "conv2d":
        return x.reshape(-1, x.shape[-1]).mean(dim=0)
    top, left, bottom, right = node.attrs["padding"]
    picture = functional.pad(x.mean(dim=0), (left, right, top, bottom))
    read = functional.unfold(picture, taps, node.attrs["dilation"], stride=node.attrs["stride"])
    return read.mean(dim=1)


def best_range(counts: np.ndarray) -> tuple[float, float]:
    """Find the range of least squared error: a wider one clips less, a narrower rounds finer."""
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


def _run(graph: Graph, inputs: Mapping[str, Tensor]) -> Iterator[tuple[Node, list[Any], Any]]:
    """Runs the graph through torch, and gives each node with its operands and its result."""
    kinds = zip(graph.inputs, graph.input_types, strict=True)  # halves are computed in float32
    converted = {each.name: inputs[each.name].to(kind.dtype) for each, kind in kinds}
    return interpret(graph, converted, run_checked)
