"""The levels that a network states for itself, by its `quantise` nodes, as a QDQ file does."""

import math
from collections.abc import Mapping

from cocolab.graph import Graph, Node
from cocolab.graph.operators import unwrapped
from cocolab.graph.rewriting.roundings import COMMUTING
from cocolab.storage.integers import Levels

_MOVES = (*COMMUTING, "concat", "expand", "pad")


def stated_levels(graph: Graph) -> dict[str, Levels]:
    """Find the values that are sure to lie on 256 levels, by name."""
    found: dict[str, Levels] = {}
    for node in graph.nodes:
        if levels := _levels_of(node, found):
            found[node.name] = levels
    return found


def _levels_of(node: Node, found: Mapping[str, Levels]) -> Levels | None:
    last = node.attrs["body"].nodes[-1] if node.op == "loop" else node
    if last.op == "quantise":
        return Levels(**last.attrs)
    if "rounding" in node.attrs and node.attrs.keys().isdisjoint(("residual", "clamp")):
        return Levels(*node.attrs["rounding"])
    # Zero is a level, so a ReLU and a border of zeros bring in no other value.
    has_bounds = any(end and not math.isinf(end) for end in node.attrs.get("clamp", ()))
    if unwrapped(node).op not in _MOVES or has_bounds or node.attrs.get("value"):
        return None
    sources = set(map(found.get, node.inputs))
    return sources.pop() if len(sources) == 1 else None
