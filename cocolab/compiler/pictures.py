"""Recognises pictures, and the operators that make each plane of one from its own."""

from cocolab.graph import Graph, Node
from cocolab.graph.operators import suits_a_kernel

# Past this, float32 could not number the pixels, which is how their sources are found.
_LONGEST_SIDE = 2**20


def are_pictures(graph: Graph, *names: str) -> bool:
    """Whether each value is a batch of float32 pictures of a known size."""
    types = (graph.types[name] for name in names)
    return all(suits_a_kernel(t) and t.is_static and len(t.shape) == 4 for t in types)


def maps_plane_to_plane(graph: Graph, node: Node) -> bool:
    """Whether a move keeps its samples and channels, and all its settings are constants."""
    result, source = (graph.types[name].shape for name in (node.name, node.inputs[0]))
    is_fixed = all(name in graph.constants for name in node.inputs[1:])
    return is_fixed and result[:2] == source[:2] and max(source[2:]) <= _LONGEST_SIDE
