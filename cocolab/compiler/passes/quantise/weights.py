"""Puts in a network's rounded weights before any other pass, so that its file can hold them.

Later passes only scale, drop or rearrange filters and channels, so the kernels find the same codes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cocolab.graph import Graph, Node
from cocolab.graph.folding import fold_constants
from cocolab.graph.operators import weights_of
from cocolab.graph.operators.weights import ROWS, TRANSPOSED_FILTERS, Weights

Axes = tuple[int, ...]

# An embedding multiplies nothing, and so is no layer, but its table is rounded too.
_EMBEDDING, _TABLE = "aten.embedding.default", Weights(("weight",), ROWS)


class Rounded(NamedTuple):
    """A weight as codes, times a scale for each filter, times perhaps a gain for each channel.

    All three have the weight's axes. Where filters lie along the first, `gains` has a row for each
    of their groups.
    """

    codes: Tensor
    scales: Tensor
    gains: Tensor | None = None

    def values(self) -> Tensor:
        weight = self.codes.float().mul_(self.scales)
        if self.gains is not None:
            weight.unflatten(0, (len(self.gains), -1)).mul_(self.gains.unsqueeze(1))
        return weight


class Key(NamedTuple):
    """What a weight is known by in every trace."""

    digest: bytes
    shape: tuple[int, ...]
    inside: Axes  # one filter
    is_table: bool


RoundedWeights = Mapping[Key, Rounded]  # any other weight stays as it is

# So that each new shape need not make them again.
_latest = WeakKeyDictionary[Graph, tuple[RoundedWeights, Graph]]()
_keys = WeakKeyDictionary[Graph, dict[str, Key]]()


def with_rounded_weights(trace: Graph, weights: RoundedWeights) -> Graph:
    if trace not in _latest or _latest[trace][0] is not weights:
        _latest.pop(trace, None)  # first, so that memory need not hold both
        whole = with_whole_weights(trace)
        keys = weight_keys(trace) if weights else {}
        values = {name: weights[key].values() for name, key in keys.items() if key in weights}
        _latest[trace] = weights, replace(whole, constants=whole.constants | values)
    return _latest[trace][1]


def with_whole_weights(trace: Graph) -> Graph:
    """Make each weight one constant, and give a tied embedding its own.

    The gains and compensation that suit the layer would spoil the table.
    """
    folded = fold_constants(trace, weights=False)
    layers = {name for node in folded.nodes if node.op != _EMBEDDING for name in node.inputs}
    tied = {name: f"{name}:table" for name in _tables(folded) & layers}
    nodes = (node.reading(tied) if node.op == _EMBEDDING else node for node in folded.nodes)
    tables = {table: folded.constants[name] for name, table in sorted(tied.items())}
    return folded.rebuilt(nodes, tables) if tied else folded


def weight_keys(trace: Graph) -> dict[str, Key]:
    """Find the key of each weight that can be rounded, by its name in `with_whole_weights`."""
    if trace not in _keys:
        _keys[trace] = _keys_of(with_whole_weights(trace))
    return _keys[trace]


def _keys_of(trace: Graph) -> dict[str, Key]:
    keys, tables = {}, _tables(trace)
    for name, inside in weights_to_round(trace).items():
        weight = trace.constants[name].contiguous().numpy()
        keys[name] = Key(hashlib.sha256(weight.data).digest(), weight.shape, inside, name in tables)
    return keys


def _tables(trace: Graph) -> set[str]:
    names = (_TABLE.names_in(node) for node in trace.nodes if node.op == _EMBEDDING)
    return set().union(*names) & trace.constants.keys()


def weights_to_round(trace: Graph) -> dict[str, Axes]:
    """Find the constants that are only ever weights, each with the axes inside one filter."""
    uses: dict[str, set[Axes]] = defaultdict(set, {name: {()} for name in trace.output_names})
    for node in trace.nodes:
        weights = dict(_weights_of(trace, node))
        for name in node.inputs:
            uses[name].add(weights.get(name, ()))
    return {name: max(axes) for name, axes in uses.items() if len(axes) == 1 and max(axes)}


def _weights_of(trace: Graph, node: Node) -> Iterator[tuple[str, Axes]]:
    weights = _TABLE if node.op == _EMBEDDING else weights_of(node)
    if weights is None or weights.filter_axes is None:
        return
    inside = ROWS if node.attrs.get("transB") else weights.filter_axes
    for name in weights.names_in(node):
        weight = trace.constants.get(name)
        if _can_be_rounded(weight):
            axes = tuple(range(weight.ndim))[inside]
            yield name, (0, *axes) if inside == TRANSPOSED_FILTERS else axes


def _can_be_rounded(weight: Tensor | None) -> TypeGuard[Tensor]:
    if weight is None or weight.dtype != torch.float32 or weight.ndim < 2:
        return False
    return weight.numel() > 0 and all(end.isfinite() for end in weight.aminmax())
