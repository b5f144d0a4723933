"""Chooses each layer's storage format, from the structure of its zeros."""

from collections.abc import Callable, Mapping

import numpy as np

from cocolab.compiler.flags import Flags
from cocolab.compiler.weight_cache import WeightCache
from cocolab.graph import Graph, Node
from cocolab.graph.operators import WEIGHTED
from cocolab.kernels.convolution.methods import SUBSTITUTES
from cocolab.kernels.convolution.plain_steps import PLAIN_FORMATS
from cocolab.kernels.formats import FORMAT_COSTS
from cocolab.storage import Dense, Fkw, Storage
from cocolab.storage.choice import FORMATS, encode, stored_weights
from cocolab.storage.patterns import masks_of, patterns_of, share_patterns


def is_matrix_product(graph: Graph, flags: Flags, node: Node) -> bool:
    """Whether a layer runs as a linear one.

    So does a 1x1 convolution of one pixel, as in squeeze-and-excite, which would fill one lane.
    """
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


def runs_on_tiles(
    graph: Graph, flags: Flags, node: Node, storages: Mapping[str, Storage], own_kernel: object
) -> bool:
    """Whether a node that has a kernel is a convolution, and has that from one of the methods."""
    if node.op not in ("conv2d", "winograd2d") or is_matrix_product(graph, flags, node):
        return False
    return own_kernel is None or not suits_own_kernel(node, storages[node.name])


def other_methods(flags: Flags, storage: Storage) -> tuple[str, ...]:
    """The methods that may stand in for a format's own: none, if a flag names or concerns it."""
    is_about_patterns = not isinstance(storage, Dense) and not (flags.reorder and flags.reuse_loads)
    if flags.storage != "auto" or is_about_patterns:
        return ()
    return tuple(each.name for each in SUBSTITUTES if flags.fast_math or not each.mixes_pixels)


def store_weights(
    graph: Graph,
    flags: Flags,
    accepts: Callable[[Graph, Node], object],
    cache: WeightCache | None = None,
) -> dict[str, Storage]:
    """The stored weight of each layer that has one and has a kernel, by node."""
    layers = (node for node in graph.nodes if node.op in (*WEIGHTED, "recurrence"))
    nodes = [node for node in layers if accepts(graph, node)]
    weights = {node.name: graph.constants[node.inputs[1]].numpy() for node in nodes}
    for name in (node.name for node in nodes if is_matrix_product(graph, flags, node)):
        weights[name] = weights[name].reshape(weights[name].shape[:2])
    cache = WeightCache() if cache is None else cache
    cached = {node.name: cache.find(node.label, weights[node.name]) for node in nodes}
    if all(cached.values()):
        return cached  # type: ignore[return-value]
    stored = _encoded(nodes, weights, flags)
    for node in nodes:
        stored[node.name] = cached[node.name] or stored[node.name]
        cache.put(node.label, weights[node.name], stored[node.name])
    return stored


def _encoded(nodes: list[Node], weights: dict[str, np.ndarray], flags: Flags) -> dict[str, Storage]:
    kinds = {node.name: _choose(node, weights[node.name], flags) for node in nodes}
    patterned = (name for name, kind in kinds.items() if kind == Fkw.kind)
    shared = share_patterns({name: patterns_of(masks_of(weights[name])) for name in patterned})
    return {
        name: encode(weights[name], kind, shared.get(name), reorder=flags.reorder)
        for name, kind in kinds.items()
    }


def _choose(node: Node, weight: np.ndarray, flags: Flags) -> str:
    """The format that the flags name, if it can run the layer, and else the quickest that can."""
    if (groups := node.attrs.get("groups", 1)) > 1 and weight.shape[1] == 1:
        return Dense.kind
    is_plain = node.op == "conv2d" and not flags.vectorize
    kinds = [kind for kind in FORMAT_COSTS if kind in PLAIN_FORMATS or not is_plain]
    if groups > 1:  # no entry may span two groups
        kinds = [kind for kind in kinds if len(weight) // groups % FORMATS[kind].height == 0]
    counts = stored_weights(weight, kinds)
    if flags.storage in counts:
        return flags.storage

    def time(kind: str) -> float:
        costs = FORMAT_COSTS[kind]
        convolution = costs.int8_convolution if flags.precision == "int8" else costs.convolution
        return counts[kind] * (costs.linear if weight.ndim == 2 else convolution)

    return min(counts, key=time)
