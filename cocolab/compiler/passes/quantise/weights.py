"""Rounds a network's weights to int8 before any other pass, so that its file can hold them exactly.

Folding a BatchNorm scales whole filters, so the kernels later find the same codes again.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard
from weakref import WeakKeyDictionary

import torch

from cocolab.compiler.passes.quantise.ranges import are_alike, magnitude_of
from cocolab.graph import Graph, Node
from cocolab.graph.folding import fold_constants
from cocolab.graph.operators import weights_of
from cocolab.graph.operators.weights import ROWS, TRANSPOSED_FILTERS, Weights
from cocolab.storage.integers import FEWEST_CHANNELS, round_filters

Axes = tuple[int, ...]
Magnitudes = tuple[float, ...]

# An embedding multiplies nothing, and so is no layer, but its table is rounded too.
_EMBEDDING, _TABLE = "aten.embedding.default", Weights(("weight",), ROWS)
# So that each new shape need not round them again.
_rounded = WeakKeyDictionary[Graph, tuple[Magnitudes, Graph]]()


def with_rounded_weights(trace: Graph, exact: Magnitudes = ()) -> Graph:
    """Round all weights but those whose magnitudes are in `exact`."""
    if trace not in _rounded or _rounded[trace][0] != exact:
        folded = fold_constants(trace, weights=False)
        constants = dict(folded.constants)
        for name, inside in weights_to_round(folded, exact).items():
            codes, scales = round_filters(constants[name].numpy(), inside)
            constants[name] = torch.from_numpy(codes * scales)
        _rounded[trace] = exact, replace(folded, constants=constants)
    return _rounded[trace][1]


def weights_to_round(trace: Graph, exact: Magnitudes = ()) -> dict[str, Axes]:
    """Find the constants that are only ever weights, each with the axes inside one filter."""
    uses: dict[str, set[Axes]] = defaultdict(set, {name: {()} for name in trace.output_names})
    for node in trace.nodes:
        weights = dict(_weights_of(trace, node))
        for name in node.inputs:
            uses[name].add(weights.get(name, ()))
    found = {name: max(axes) for name, axes in uses.items() if len(axes) == 1 and max(axes)}
    for name in list(found) if exact else ():
        magnitude = magnitude_of(trace.constants[name])
        if any(are_alike(magnitude, other) for other in exact):
            del found[name]
    return found


def _weights_of(trace: Graph, node: Node) -> Iterator[tuple[str, Axes]]:
    weights = _TABLE if node.op == _EMBEDDING else weights_of(node)
    if weights is None or weights.filter_axes is None:
        return
    inside = ROWS if node.attrs.get("transB") else weights.filter_axes
    for name in weights.names_in(node):
        weight = trace.constants.get(name)
        if _can_be_rounded(weight) and weight.shape[1] >= FEWEST_CHANNELS:
            axes = tuple(range(weight.ndim))[inside]
            yield name, (0, *axes) if inside == TRANSPOSED_FILTERS else axes


def _can_be_rounded(weight: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    if weight is None or weight.dtype != torch.float32 or weight.ndim < 2:
        return False
    return weight.numel() > 0 and bool(weight.isfinite().all())
