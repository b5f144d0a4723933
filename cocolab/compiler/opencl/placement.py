"""Decides what runs on the device. Every crossing is a transfer, so as much as can does."""

from functools import partial

from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Refusal, require
from cocolab.compiler.lowering import accepts
from cocolab.compiler.opencl.operators import LOWERERS
from cocolab.compiler.opencl.operators.elementwise import fits_a_map, gives_floats
from cocolab.compiler.passes.fusion import as_loop, chains
from cocolab.graph import Graph


def fuse_loops(graph: Graph, flags: Flags) -> Graph:
    """Make a loop of each chain of element-wise operators."""
    found = chains(graph, partial(fits_a_map, graph, flags), partial(gives_floats, graph))
    loops = {end: as_loop(graph, chain) for end, chain in found.items() if len(chain) > 1}
    inside = {node.name for end in loops for node in found[end][:-1]}
    return graph.rebuilt(loops.get(n.name, n) for n in graph.nodes if n.name not in inside)


def refusals(graph: Graph, flags: Flags) -> dict[str, Refusal]:
    """The nodes that run in torch, by name.

    The device gets the layers, and the cheap work that leads to one or follows from one.
    """
    able = {node.name: accepts(LOWERERS, graph, flags, node) for node in graph.nodes}
    wanted: set[str] = set()
    for node in reversed(graph.nodes):
        if able[node.name] and (not LOWERERS[node.op].is_cheap or node.name in wanted):
            wanted.update((node.name, *node.inputs))
    placed, refused = set[str](), dict[str, Refusal]()
    for node in graph.nodes:
        verdict = able[node.name] and require(
            node.name in wanted or not placed.isdisjoint(node.inputs),
            "no layer beside it runs on the device, and it is not worth two transfers",
        )
        if verdict:
            placed.add(node.name)
        else:
            refused[node.name] = verdict
    return refused
