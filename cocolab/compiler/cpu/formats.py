"""Chooses each layer's storage format, from the structure of its zeros."""

from collections.abc import Callable

import numpy as np

from cocolab.compiler.cpu.weight_cache import WeightCache
from cocolab.compiler.flags import Flags
from cocolab.graph import Graph, Node
from cocolab.graph.operators import WEIGHTED
from cocolab.storage import Blocks, Fkw, Storage
from cocolab.storage.choice import encode, is_3x3, stored_weights
from cocolab.storage.patterns import PatternSet, masks_of, patterns_of, share_patterns

# The time for each stored weight, beside a dense kernel's.
WEIGHT_COST = {
    "conv2d": {"dense": 1.0, "fkw": 1.25, "block": 1.2, "csr": 1.7},
    "linear": {"dense": 1.0, "block": 1.6, "csr": 5.0},
}


def is_matrix_product(graph: Graph, flags: Flags, node: Node) -> bool:
    """So is a 1x1 convolution of one pixel, as in squeeze-and-excite, which would fill one lane."""
    if node.op != "conv2d":
        return node.op == "linear"
    shapes = [graph.types[name].shape for name in (node.name, *node.inputs[:2])]
    is_simple = node.attrs["groups"] == 1 and not any(node.attrs["padding"])
    has_idle_lanes = shapes[0][0] < flags.machine.lanes
    return is_simple and has_idle_lanes and all(shape[2:] == (1, 1) for shape in shapes)


def suits_own_kernel(node: Node, storage: Storage | None) -> bool:
    if not isinstance(storage, Fkw):
        return False
    return {*node.attrs["stride"], *node.attrs["dilation"], node.attrs["groups"]} == {1}


def other_methods(flags: Flags, storage: Storage) -> tuple[str, ...]:
    """What may stand in for a format's own kernel: nothing, if a flag names it or is about it."""
    is_about_patterns = storage.kind != "dense" and not (flags.reorder and flags.reuse_loads)
    if flags.storage != "auto" or is_about_patterns:
        return ()
    return ("taps", "winograd") if flags.fast_math else ("taps",)


def store_weights(
    graph: Graph,
    flags: Flags,
    accepts: Callable[[Graph, Node], object],
    shelf: WeightCache | None = None,
) -> dict[str, Storage]:
    """The stored weight of each layer that has one and has a kernel, by node."""
    layers = (node for node in graph.nodes if node.op in (*WEIGHTED, "recurrence"))
    nodes = [node for node in layers if accepts(graph, node)]
    weights = {node.name: graph.constants[node.inputs[1]].numpy() for node in nodes}
    for name in (node.name for node in nodes if is_matrix_product(graph, flags, node)):
        weights[name] = weights[name].reshape(weights[name].shape[:2])
    shelf = WeightCache() if shelf is None else shelf
    shelved = {node.name: shelf.find(node.label, weights[node.name]) for node in nodes}
    if all(shelved.values()):
        return shelved  # type: ignore[return-value]
    stored = _encoded(nodes, weights, flags)
    for node in nodes:
        stored[node.name] = shelved[node.name] or stored[node.name]
        shelf.put(node.label, weights[node.name], stored[node.name])
    return stored


def _encoded(nodes: list[Node], weights: dict[str, np.ndarray], flags: Flags) -> dict[str, Storage]:
    own = {
        name: patterns_of(masks_of(weight)) for name, weight in weights.items() if is_3x3(weight)
    }
    kinds = {
        node.name: _choose(node, weights[node.name], own.get(node.name), flags) for node in nodes
    }
    shared = share_patterns({name: own[name] for name, kind in kinds.items() if kind == "fkw"})
    return {
        name: encode(weights[name], kind, shared.get(name), reorder=flags.reorder)
        for name, kind in kinds.items()
    }


def _choose(node: Node, weight: np.ndarray, patterns: PatternSet | None, flags: Flags) -> str:
    counts, shape = stored_weights(weight, patterns), weight.shape
    if node.op == "conv2d" and not flags.vectorize:
        del counts["block"]  # it has no plain kernel
    if (groups := node.attrs.get("groups", 1)) > 1 and shape[1] == 1:
        return "dense"
    if shape[0] // groups % Blocks.height and groups > 1:
        counts.pop("block", None)  # a block would span two groups
    if flags.storage in counts:
        return flags.storage
    costs = WEIGHT_COST["linear" if weight.ndim == 2 else "conv2d"]
    return min(counts, key=lambda kind: counts[kind] * costs[kind])
