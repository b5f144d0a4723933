"""The levels that a network states for itself, by its `quantise` nodes, as a QDQ file does."""

import math
from collections.abc import Iterable, Mapping

from cocolab.compiler.passes.moves.recognising import pieces_of
from cocolab.graph import Graph, Node
from cocolab.graph.operators import unwrapped
from cocolab.graph.rewriting.roundings import COMMUTING
from cocolab.storage.integers import Levels

_MOVES = (*COMMUTING, "concat", "expand", "pad")


def stated_levels(graph: Graph) -> dict[str, Levels]:
    """Find the values that are sure to lie on 256 levels, by name."""
    found: dict[str, Levels] = {}
    for node in graph.nodes:
        if levels := _levels_of(graph, node, found):
            found[node.name] = levels
    return found


def _levels_of(graph: Graph, node: Node, found: Mapping[str, Levels]) -> Levels | None:
    last = node.attrs["body"].nodes[-1] if node.op == "loop" else node
    if last.op == "quantise":
        return Levels(**last.attrs)
    if "rounding" in node.attrs and node.attrs.keys().isdisjoint(("residual", "clamp")):
        return Levels(*node.attrs["rounding"])
    # Zero is a level, so a ReLU and a border of zeros bring in no other value.
    if node.op == "move":
        sources = {piece.source for piece in pieces_of(node)}
        zeros = {x for x in sources & graph.constants.keys() if not graph.constants[x].any()}
        return _shared(sources - zeros, found)
    has_bounds = any(end and not math.isinf(end) for end in node.attrs.get("clamp", ()))
    if unwrapped(node).op not in _MOVES or has_bounds or node.attrs.get("value"):
        return None
    return _shared(node.inputs, found)


def _shared(names: Iterable[str], found: Mapping[str, Levels]) -> Levels | None:
    levels = set(map(found.get, names))
    return levels.pop() if len(levels) == 1 else None
