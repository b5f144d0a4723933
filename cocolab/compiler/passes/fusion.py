"""Fusion: several operators become one, so that what passes between them stays in registers.

A layer takes over the residual sum, the activation and the pool that follow it. Element-wise
operators that are left join up in chains.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cocolab.graph.graph import Graph
from cocolab.graph.node import Body, Node
from cocolab.graph.operators import epilogue_of

LONGEST_CHAIN = 48
_HALVING = {"taps": (2, 2), "stride": (2, 2), "padding": (0, 0, 0, 0), "dilation": (1, 1)}


def fuse(graph: Graph, has_epilogue: Callable[[Node], bool], *, rounds: bool = False) -> Graph:
    """Fuse into the nodes whose kernels have an epilogue. `rounds` says if those can quantise."""
    readers, outputs = graph.readers(), graph.output_names
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        # Any other rounding is free, as the layer then writes its result as codes.
        stays = node.op == "quantise" and not (rounds and _is_an_addend(graph, readers[node.name]))
        for source in () if stays else node.inputs:
            layer = nodes.get(source)
            alone = len(readers[source]) == 1 and source not in outputs
            if layer and alone and has_epilogue(layer) and (fused := _absorb(graph, layer, node)):
                # The fused node runs where its last part did, when the residual is sure to exist.
                del nodes[source]
                node = replace(fused, name=node.name)
                break
        nodes[node.name] = node
    return graph.rebuilt(nodes.values())


def _is_an_addend(graph: Graph, readers: Sequence[Node]) -> bool:
    """Whether a value with these readers goes only into a sum of pictures of several pixels."""
    if [reader.op for reader in readers] != ["add"]:
        return False
    first, second = (graph.types[name] for name in readers[0].inputs)
    return first == second and first.shape[2:] != (1, 1)


def _absorb(graph: Graph, layer: Node, after: Node) -> Node | None:
    """Return the layer with the node after it in its epilogue, if it can go there."""
    takes, done = epilogue_of(layer), layer.attrs.keys()
    if after.op == "quantise" and "rounding" in takes and done.isdisjoint(takes):
        rounding = after.attrs["scale"], after.attrs["zero_point"]
        return replace(layer, attrs={**layer.attrs, "rounding": rounding})
    if (
        after.op == "add"
        and len({graph.types[name] for name in after.inputs}) == 1
        and "residual" in takes
        and not done & {"residual", "clamp", "pool"}
    ):
        (residual,) = (name for name in after.inputs if name != layer.name)
        inputs = (*layer.inputs, residual)
        return replace(layer, inputs=inputs, attrs={**layer.attrs, "residual": True})
    # A clamp commutes with a maximum, so it may come before or after the pool.
    if after.op == "clamp" and "clamp" in takes and "clamp" not in done:
        return replace(layer, attrs={**layer.attrs, **after.attrs})
    if after.op == "max_pool2d" and "pool" in takes and not done & {"residual", "pool"}:
        has_odd_side = any(side % 2 for side in graph.types[layer.name].shape[2:])
        overhangs = after.attrs["ceil_mode"] and has_odd_side
        if _HALVING.items() <= after.attrs.items() and not overhangs:
            return replace(layer, attrs={**layer.attrs, "pool": True})
    return None


def chains(
    graph: Graph, fits: Callable[[Node], object], may_end: Callable[[Node], bool] = lambda _: True
) -> dict[str, list[Node]]:
    """Group the nodes that fit, each in order and under the name of its last.

    A node joins a chain if all its readers are in that chain. So a chain may fork and meet again,
    but only its last value is seen from outside, and no path can leave it and come back.
    """
    readers, outputs = graph.readers(), set(graph.output_names)
    found: dict[str, list[Node]] = {}
    chain_of: dict[str, str] = {}
    for node in filter(fits, reversed(graph.nodes)):
        kind, ends = graph.types[node.name], {chain_of.get(r.name) for r in readers[node.name]}
        end = ends.pop() if len(ends) == 1 and node.name not in outputs else None
        # A smaller value stays out, or it would be computed again wherever it is broadcast.
        if end is None or graph.types[end].shape != kind.shape or len(found[end]) == LONGEST_CHAIN:
            if not may_end(node):
                continue
            end = node.name
        chain_of[node.name] = end
        found.setdefault(end, []).append(node)
    return {end: chain[::-1] for end, chain in found.items()}


def as_loop(graph: Graph, chain: Sequence[Node]) -> Node:
    inside, last = {node.name for node in chain}, chain[-1]
    reads = tuple(dict.fromkeys(n for node in chain for n in node.inputs if n not in inside))
    body, kind = Body(reads, tuple(chain), (last.name,)), graph.types[last.name]
    attrs = {"body": body, "shape": kind.shape, "dtype": kind.dtype}
    return Node(last.name, "loop", reads, attrs, last.layer)
