"""Rounds the weights of a network as it was traced, and leaves out those that this would spoil."""

import random
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from cocolab.compiler.calibration import watching
from cocolab.compiler.calibration.comparison import is_spoilt
from cocolab.compiler.calibration.compensation import Moments, compensated
from cocolab.compiler.calibration.gains import Reader, best_gains
from cocolab.compiler.calibration.readings import Reading, Readings, Rescaled
from cocolab.compiler.calibration.running import Runner, types_of
from cocolab.compiler.calibration.samples import Inputs
from cocolab.compiler.calibration.spared import Spared
from cocolab.compiler.calibration.watching import ROWS
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.legalise.sequences import signals_as_pictures
from cocolab.compiler.passes.quantise.stated import stated_levels
from cocolab.compiler.passes.quantise.weights import (
    Key,
    Rounded,
    RoundedWeights,
    weight_keys,
    with_rounded_weights,
    with_whole_weights,
)
from cocolab.compiler.passes.widening import in_float32
from cocolab.compiler.variants import Types, Variants
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.folding import fold_constants, scale_and_shift
from cocolab.graph.node import leaves_of
from cocolab.graph.operators import WEIGHTED, suits_a_kernel, weights_of
from cocolab.graph.operators.weights import FILTERS, TRANSPOSED_FILTERS
from cocolab.graph.rewriting.roundings import with_roundings
from cocolab.graph.rewriting.rules import RULES
from cocolab.graph.simplifier import Simplifier
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import exact_filters, round_filters
from cocolab.support.progress import checkpoint, track

_ROWS_FOR_MOMENTS, _ROWS_FOR_A_COLUMN = 4096, 32
_SHARING_THE_ROWS = 16  # batches at most, so that cheap networks are checked on more rows
_AS_LINEAR_LAYERS = Simplifier([RULES["open_products"], RULES["product_to_linear"]], fast_math=True)


def rounded_weights(
    variants: Variants, flags: Flags, given: list[Inputs], few: int, spared: Spared
) -> tuple[RoundedWeights, Readings]:
    """Round on all the batches, and check on the first `few`. Also give what the layers read."""
    rounded, readings = _all_rounded(variants, flags, given, spared)
    spoilt = _spoilt(variants, flags, given[:few], rounded)
    return {key: weight for key, weight in rounded.items() if key not in spoilt}, readings


@dataclass(eq=False)
class _Weight:
    """A weight of the trace, and what convolutions and linear layers have multiplied it by."""

    values: Tensor
    key: Key
    readers: list[Reader] = field(default_factory=list)  # one for each call
    moments: Moments | None = None
    is_residual: bool = False  # whether a sum reads the same input
    reads_levels: bool = False  # whether the network rounds that input itself, and so has no gains
    fellows: list["_Weight"] = field(default_factory=list)  # all that share its gains, itself too

    def __post_init__(self) -> None:
        self.fellows.append(self)

    @property
    def is_turned(self) -> bool:
        """Whether it has its filters in columns, as the right side of a product does."""
        return self.key.inside == (0,)

    def is_read_as(self, weight: Tensor) -> bool:
        """Whether a layer has this weight, perhaps turned, or with a signal's taps in a row."""
        own = self.values.T if self.is_turned else self.values
        has_filters_first = self.is_turned or self.key.inside == tuple(range(1, own.ndim))
        own = own.unsqueeze(2) if own.ndim == 3 else own
        return has_filters_first and not self.key.is_table and own.equal(weight)

    def join(self, other: "_Weight") -> None:
        if self.fellows is not other.fellows:
            self.fellows += other.fellows
            for each in other.fellows:
                each.fellows = self.fellows

    def rounded(self, gains: Tensor | None) -> Rounded:
        own = self.values.numpy(), self.key.inside
        codes_already = exact_filters(*own) if self.reads_levels else None
        if codes_already or self.moments is None:
            return Rounded(*map(torch.from_numpy, codes_already or round_filters(*own)))
        weight, groups = self.readers[0].weight, self.moments.groups
        ones = torch.ones(groups * weight.shape[1])
        codes, scales = compensated(weight, ones if gains is None else gains, self.moments)
        if self.is_turned:
            return Rounded(
                codes.T.contiguous(), scales[None], gains if gains is None else gains[:, None]
            )
        taps = [1] * (self.values.ndim - 2)
        by_group = gains if gains is None else gains.view(groups, -1, *taps)
        return Rounded(codes.view(self.values.shape), scales.view(-1, 1, *taps), by_group)


@dataclass
class _Call:
    """One call of a layer in the trace."""

    node: Node
    filters: Tensor  # as a convolution's
    weight: _Weight | None = None  # unless it is not rounded as a matrix
    reading: Reading = field(default_factory=Reading)

    def add(self, x: Tensor, batches: int) -> None:
        """Take in one of so many batches."""
        self.reading.add(watching.ends_of(self.node, x), x.numel())
        if (weight := self.weight) is None:
            return
        if not self.reading.windows:
            weight.readers.append(Reader(self.filters, self.reading))
        weight.moments = weight.moments or Moments(self.filters, self.node.attrs.get("groups", 1))
        rows = min(max(_ROWS_FOR_A_COLUMN * self.filters[0].numel(), ROWS), _ROWS_FOR_MOMENTS)
        chance = random.Random(weight.moments.rows)
        windows = watching.some_windows(self.node, x, self.filters, ceil_div(rows, batches), chance)
        weight.moments.add(windows)
        self.reading.windows.add(windows[: ceil_div(ROWS, batches)])

    def rescaled(self, gains: Tensor | None) -> Rescaled:
        by_group = self.filters.unflatten(0, (self.node.attrs.get("groups", 1), -1))
        are_read = (by_group.amax(dim=1) > 0) | (by_group.amin(dim=1) < 0)
        ones = are_read.flatten(2).any(dim=2).flatten().float()
        return Rescaled(self.reading, ones if gains is None else ones * gains)


def _all_rounded(
    variants: Variants, flags: Flags, given: list[Inputs], spared: Spared
) -> tuple[dict[Key, Rounded], Readings]:
    """Round with gains and compensation where a layer's inputs are known, else to the nearest."""
    weights: dict[Key, _Weight] = {}
    groups: dict[_Weight, int] = {}
    calls: dict[tuple[Any, ...], _Call] = {}

    @lru_cache(maxsize=1)
    def take_in(trace: Graph) -> None:
        whole = with_whole_weights(trace)
        kept = {name for node in whole.nodes if node in spared for name in node.inputs}
        for name, key in weight_keys(trace).items():
            if name not in kept:
                weights.setdefault(key, _Weight(whole.constants[name], key))

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Runner, dict[str, _Call], dict[str, Tensor]]:
        bound = in_float32(variants.bind(types), flags)
        take_in(bound.general)
        folded = fold_constants(with_roundings(bound))
        graph = fold_constants(_AS_LINEAR_LAYERS(signals_as_pictures(folded)))
        stated = stated_levels(graph)
        source, residuals = watching.sources(graph), watching.residuals(graph)
        watched, first_reader = {}, dict[tuple[str, str], _Weight]()
        for node in graph.nodes:
            values = graph.constants.get(node.inputs[1]) if node.op in WEIGHTED else None
            if values is not None and suits_a_kernel(TensorType.of(values)):
                x = source[node.inputs[0]]
                weight = next((each for each in weights.values() if each.is_read_as(values)), None)
                count = node.attrs.get("groups", 1)
                if weight is not None and groups.setdefault(weight, count) == count:
                    weight.is_residual |= x in residuals
                    weight.reads_levels |= node.inputs[0] in stated
                    first_reader.setdefault((x, node.op), weight).join(weight)
                else:
                    weight = None
                call = _Call(node, watching.as_pictures(node, values), weight)
                key = node.name, weight, values.shape, tuple(node.attrs.items())
                watched[node.name] = calls.setdefault(key, call)
        return Runner(graph), watched, _folded_shifts(graph, flags)

    for inputs in track(given, "Rounding the weights"):
        run, watched, shifts = prepared(types_of(inputs))
        for node, operands, _ in run(inputs):
            if (call := watched.get(node.name)) and operands[0].numel():
                x = watching.as_pictures(node, operands[0])
                x = x - shifts[node.inputs[0]] if node.inputs[0] in shifts else x
                call.add(x, len(given))
    prepared.cache_clear()

    @cache
    def gains_for(first: _Weight) -> Tensor | None:
        if any(each.reads_levels for each in first.fellows):
            return None
        readers = [reader for each in first.fellows for reader in each.readers]
        return best_gains(readers, is_residual=any(each.is_residual for each in first.fellows))

    rounded = {}
    for key, weight in weights.items():
        checkpoint()
        rounded[key] = weight.rounded(gains_for(weight.fellows[0]))
    readings: Readings = defaultdict(list)
    for call in calls.values():
        if len(call.reading.ends) == len(given):
            gains = gains_for(call.weight.fellows[0]) if call.weight else None
            readings[call.node.label].append(call.rescaled(gains))
    return rounded, readings


def _folded_shifts(graph: Graph, flags: Flags) -> dict[str, Tensor]:
    """Find the shift of each BatchNorm that the next layer will take in, and so never read."""
    read = {node.inputs[0] for node in graph.nodes if node.op in WEIGHTED}
    norms = [node for node in graph.nodes if node.op == "batch_norm" and node.name in read]
    rewrites = Simplifier.of(flags.fast_math)(graph).rewrites if norms and flags.simplify else ()
    folded = {n for each in rewrites if each.rule == "fold_input_batch_norm" for n in each.removed}
    shifts = {}
    for norm in (norm for norm in norms if norm.name in folded):
        statistics = [graph.constants[name] for name in norm.inputs[1:]]
        shifts[norm.name] = scale_and_shift(statistics, norm.attrs["eps"])[1].float().view(-1, 1, 1)
    return shifts


def _spoilt(
    variants: Variants, flags: Flags, given: list[Inputs], rounded: RoundedWeights
) -> set[Key]:
    """Find the weights that rounding spoils, by running each layer with them rounded and not."""

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Runner, Runner, dict[str, Key]]:
        bound = in_float32(variants.bind(types), flags)
        graph = with_whole_weights(bound.general).bind(bound.input_types)
        constants = graph.constants | with_rounded_weights(bound.general, rounded).constants
        return (
            Runner(graph),
            Runner(replace(graph, constants=constants)),
            weight_keys(bound.general),
        )

    pairs: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    chance, share = random.Random(0), ROWS // min(len(given), _SHARING_THE_ROWS)
    for inputs in given:
        checkpoint()
        exact, other, keys = prepared(types_of(inputs))
        for node, operands, wanted in exact(inputs):
            if weights := tuple(keys[name] for name in node.inputs if name in keys):
                found = other.run(node, list(map(other.graph.constants.get, node.inputs, operands)))
                rows = [_as_rows(node, result) for result in (found, wanted)]
                chosen = watching.some(len(rows[0]), share, chance)
                call = weights, node.op, node.name, rows[0].shape[1]
                pairs[call].append(torch.stack([each[chosen] for each in rows]))
    return {
        key
        for (weights, op, *_), parts in pairs.items()
        if is_spoilt(*torch.cat(parts, dim=1), is_corrected=op in WEIGHTED)
        for key in weights
    }


def _as_rows(node: Node, result: Any) -> Tensor:
    """Arrange a layer's outputs as `[row, filter]`. A recurrent layer's states are left out."""
    outputs = leaves_of([result], Tensor)[0]
    weights = weights_of(node)
    if weights and weights.filter_axes in (FILTERS, TRANSPOSED_FILTERS):  # a convolution
        outputs = outputs.movedim(1, -1)
    return outputs.reshape(-1, outputs.shape[-1])
