"""Fusion: a layer takes over the residual sum, the activation and the pool that follow it."""

from collections.abc import Callable
from dataclasses import replace

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node
from cocolab.graph.operators import WEIGHTED

_HALVING = {"taps": (2, 2), "stride": (2, 2), "padding": (0, 0, 0, 0), "dilation": (1, 1)}


def fuse(graph: Graph, has_epilogue: Callable[[Node], bool]) -> Graph:
    """Fuse into the nodes whose kernels have an epilogue."""
    readers, outputs = graph.readers(), graph.output_names
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for source in node.inputs:
            layer = nodes.get(source)
            alone = len(readers[source]) == 1 and source not in outputs
            if layer and alone and has_epilogue(layer) and (fused := _absorb(graph, layer, node)):
                # The fused node runs where its last part did, when the residual is sure to exist.
                del nodes[source]
                node = replace(fused, name=node.name)
                break
        nodes[node.name] = node
    return graph.rebuilt(nodes.values())


def _absorb(graph: Graph, layer: Node, after: Node) -> Node | None:
    done = layer.attrs.keys()
    same_shapes = len({graph.types[name] for name in after.inputs}) == 1
    if (
        after.op == "add"
        and same_shapes
        and layer.op in WEIGHTED
        and not done & {"residual", "clamp", "pool"}
    ):
        (residual,) = (name for name in after.inputs if name != layer.name)
        inputs = (*layer.inputs, residual)
        return replace(layer, inputs=inputs, attrs={**layer.attrs, "residual": True})
    # A clamp commutes with a maximum, so it may come before or after the pool.
    if after.op == "clamp" and layer.op in (*WEIGHTED, "add") and "clamp" not in done:
        return replace(layer, attrs={**layer.attrs, **after.attrs})
    if after.op == "max_pool2d" and layer.op == "conv2d" and not done & {"residual", "pool"}:
        has_odd_side = any(side % 2 for side in graph.types[layer.name].shape[2:])
        overhangs = after.attrs["ceil_mode"] and has_odd_side
        if _HALVING.items() <= after.attrs.items() and not overhangs:
            return replace(layer, attrs={**layer.attrs, "pool": True})
    return None
