"""Rounds the weights of a network as it was traced, and leaves out those that this would spoil."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from cocolab.compiler.calibration import watching
from cocolab.compiler.calibration.comparison import is_spoilt
from cocolab.compiler.calibration.compensation import Moments, compensated
from cocolab.compiler.calibration.gains import Reader, best_gains
from cocolab.compiler.calibration.samples import Inputs
from cocolab.compiler.calibration.spared import Spared
from cocolab.compiler.calibration.watching import ROWS, Seen
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.legalise.sequences import signals_as_pictures
from cocolab.compiler.passes.quantise.weights import (
    Key,
    Rounded,
    RoundedWeights,
    keys_of,
    with_rounded_weights,
    with_whole_weights,
)
from cocolab.compiler.passes.widening import in_float32
from cocolab.compiler.variants import Types, Variants
from cocolab.graph import Graph, Node
from cocolab.graph.folding import fold_constants, scale_and_shift
from cocolab.graph.node import leaves_of
from cocolab.graph.operators import WEIGHTED, run_checked, weights_of
from cocolab.graph.operators.weights import FILTERS, TRANSPOSED_FILTERS
from cocolab.graph.rewriting.rules import RULES
from cocolab.graph.simplifier import Simplifier
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import round_filters
from cocolab.support.progress import checkpoint, track

_ROWS_FOR_MOMENTS = 4096
# The weights are judged on as many batches as give so many outputs. Each has a share of the rows.
_ENOUGH_OUTPUTS, _FEWEST_BATCHES = 2**27, 16
_AS_LINEAR_LAYERS = Simplifier([RULES["open_products"], RULES["product_to_linear"]], fast_math=True)


def rounded_weights(
    variants: Variants, flags: Flags, given: list[Inputs], spared: Spared
) -> RoundedWeights:
    rounded = _all_rounded(variants, flags, given, spared)
    spoilt = _spoilt(variants, flags, given, rounded)
    return {key: weight for key, weight in rounded.items() if key not in spoilt}


@dataclass(eq=False)
class _Weight:
    """A weight of the trace, and what convolutions and linear layers have multiplied it by."""

    values: Tensor
    key: Key
    reader: Reader | None = None
    moments: Moments | None = None
    is_residual: bool = False  # whether a sum reads the same input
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

    def add(self, node: Node, x: Tensor, weight: Tensor, turn: int, turns: int) -> None:
        self.reader = self.reader or Reader(weight, (Seen(), Seen()))
        self.moments = self.moments or Moments(weight, node.attrs.get("groups", 1))
        seen, chance = self.reader.halves[turn % 2], random.Random(self.moments.rows)
        seen.ends.append(watching.ends_of(node, x))
        windows = watching.some_windows(node, x, weight, ceil_div(_ROWS_FOR_MOMENTS, turns), chance)
        seen.windows.append(windows[: ceil_div(ROWS, turns)].clone())
        self.moments.add(windows)

    def rounded(self, gains: Tensor | None) -> Rounded:
        if self.reader is None or self.moments is None:
            return Rounded(
                *map(torch.from_numpy, round_filters(self.values.numpy(), self.key.inside))
            )
        weight, groups = self.reader.weight, len(self.moments.blocks[0])
        ones = torch.ones(groups * weight.shape[1])
        codes, scales = compensated(weight, ones if gains is None else gains, self.moments)
        if self.is_turned:
            return Rounded(
                codes.T.contiguous(), scales[None], gains if gains is None else gains[:, None]
            )
        taps = [1] * (self.values.ndim - 2)
        by_group = gains if gains is None else gains.view(groups, -1, *taps)
        return Rounded(codes.view(self.values.shape), scales.view(-1, 1, *taps), by_group)


def _all_rounded(
    variants: Variants, flags: Flags, given: list[Inputs], spared: Spared
) -> dict[Key, Rounded]:
    """Round with gains and compensation where a layer's inputs are known, else to the nearest."""
    weights: dict[Key, _Weight] = {}
    groups: dict[_Weight, int] = {}

    @lru_cache(maxsize=1)
    def take_in(trace: Graph) -> None:
        whole = with_whole_weights(trace)
        kept = {name for node in whole.nodes if node in spared for name in node.inputs}
        for name, key in keys_of(whole).items():
            if name not in kept:
                weights.setdefault(key, _Weight(whole.constants[name], key))

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Graph, dict[str, _Weight], dict[str, Tensor]]:
        bound = in_float32(variants.bind(types), flags)
        take_in(bound.general)
        graph = fold_constants(_AS_LINEAR_LAYERS(signals_as_pictures(fold_constants(bound))))
        source, residuals = watching.sources(graph), watching.residuals(graph)
        watched, first_reader = {}, dict[tuple[str, str], _Weight]()
        for node in graph.nodes:
            if node.op in ("conv2d", "linear") and node.inputs[1] in graph.constants:
                values, x = graph.constants[node.inputs[1]], source[node.inputs[0]]
                weight = next((each for each in weights.values() if each.is_read_as(values)), None)
                count = node.attrs.get("groups", 1)
                if weight is not None and groups.setdefault(weight, count) == count:
                    watched[node.name] = weight
                    weight.is_residual |= x in residuals
                    first_reader.setdefault((x, node.op), weight).join(weight)
        return graph, watched, _folded_shifts(graph, flags)

    for turn, inputs in enumerate(track(given, "Rounding the weights")):
        graph, watched, shifts = prepared(watching.types_of(inputs))
        for node, operands, _ in watching.run(graph, inputs):
            if node.name in watched and operands[0].numel():
                x, filters = (watching.as_pictures(node, each) for each in operands[:2])
                x = x - shifts[node.inputs[0]] if node.inputs[0] in shifts else x
                watched[node.name].add(node, x, filters, turn, len(given))

    @cache
    def gains_for(first: _Weight) -> Tensor | None:
        readers = [each.reader for each in first.fellows if each.reader]
        return best_gains(readers, is_residual=any(each.is_residual for each in first.fellows))

    rounded = {}
    for key, weight in weights.items():
        checkpoint()
        rounded[key] = weight.rounded(gains_for(weight.fellows[0]))
    return rounded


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
    def prepared(types: Types) -> tuple[Graph, dict[str, Tensor], dict[str, Key]]:
        bound = in_float32(variants.bind(types), flags)
        whole = with_whole_weights(bound.general)
        constants = with_rounded_weights(bound.general, rounded).constants
        return whole.bind(bound.input_types), constants, keys_of(whole)

    pairs: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    chance, outputs = random.Random(0), 0
    for inputs in chance.sample(given, len(given)):
        checkpoint()
        graph, constants, keys = prepared(watching.types_of(inputs))
        for node, operands, wanted in watching.run(graph, inputs):
            if weights := tuple(keys[name] for name in node.inputs if name in keys):
                found = run_checked(node, list(map(constants.get, node.inputs, operands)))
                rows = [_as_rows(node, result) for result in (found, wanted)]
                chosen = watching.some(
                    len(rows[0]), ROWS // min(len(given), _FEWEST_BATCHES), chance
                )
                call = weights, node.op, node.name, rows[0].shape[1]
                pairs[call].append(torch.stack([each[chosen] for each in rows]))
                outputs += rows[0].numel()
        if outputs > _ENOUGH_OUTPUTS:
            break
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
