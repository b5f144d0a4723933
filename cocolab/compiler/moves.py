"""Classifies the operators that move a picture's channels or pixels, which tiles can follow."""

from cocolab.graph import Graph, Node
from cocolab.graph.operators import suits_a_kernel

MOVES = ("concat", "slice", "pad", "pixel_shuffle", "resample")
# Past this, float32 could not number the pixels, which is how their sources are found.
_LONGEST_SIDE = 2**20


def kind_of_move(graph: Graph, node: Node) -> str | None:
    """Return "concat", "channels" (a slice of them), "shuffle" or "resample", if one fits."""
    if node.op not in MOVES or not are_pictures(graph, node.name, *pictures_of(node)):
        return None
    if node.op == "concat":
        return "concat" if node.attrs["axis"] == 1 else None
    if node.op == "pixel_shuffle":
        return "shuffle"
    result, source = (graph.types[name].shape for name in (node.name, node.inputs[0]))
    if node.op == "slice" and (result[0], *result[2:]) == (source[0], *source[2:]):
        return "channels" if node.attrs["index"][1][2] == 1 else None
    adds_only_zeros = node.op != "pad" or str(node.attrs["value"]) in ("0", "0.0")  # not -0.0
    return "resample" if adds_only_zeros and maps_plane_to_plane(graph, node) else None


def are_pictures(graph: Graph, *names: str) -> bool:
    """Whether each value is a batch of float32 pictures of a known size."""
    types = (graph.types[name] for name in names)
    return all(suits_a_kernel(t) and t.is_static and len(t.shape) == 4 for t in types)


def maps_plane_to_plane(graph: Graph, node: Node) -> bool:
    """Whether a move keeps its samples and channels, and all its settings are constants."""
    result, source = (graph.types[name].shape for name in (node.name, node.inputs[0]))
    is_fixed = all(name in graph.constants for name in node.inputs[1:])
    return is_fixed and result[:2] == source[:2] and max(source[2:]) <= _LONGEST_SIDE


def pictures_of(node: Node) -> tuple[str, ...]:
    """Return the inputs that a move moves. Its others only say how."""
    return node.inputs if node.op == "concat" else node.inputs[:1]


def reach_of(node: Node) -> int:
    """Return how far from the nearest pixel a move may read."""
    return node.attrs.get("reach", 0)
