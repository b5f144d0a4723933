"""Decides what runs in the plan and what in torch, where either could.

Whatever has a kernel runs in the plan. But every crossing between the two is a copy, so a little
cheap work that lies among torch's layers stays with them.
"""

from collections.abc import Collection, Iterator
from functools import partial

from cocolab.compiler.cpu.formats import is_matrix_product
from cocolab.compiler.cpu.lowering import Tiles
from cocolab.compiler.cpu.operators import LOWERERS
from cocolab.compiler.flags import Flags
from cocolab.compiler.formulas import IN_LOOPS, fits_a_loop
from cocolab.compiler.limits import Refusal, require, takes_loop_part
from cocolab.compiler.lowering import accepts
from cocolab.compiler.passes.fusion import as_loop, chains
from cocolab.graph import Graph, Node
from cocolab.graph.operators import is_elementwise

_WORTH_TWO_COPIES = 3  # element-wise operators
_AMONG_TORCH = Refusal("only torch's layers are beside it, and it is not worth two copies")
_OUT_OF_ORDER = Refusal("a kernel would reorder it in memory, which fast_math=False forbids")


def refusals(graph: Graph, flags: Flags) -> dict[str, Refusal]:
    """The nodes that run in torch, by name."""
    refused = _refusals(graph, flags, in_loops=())
    for node in graph.nodes:
        if node.op in IN_LOOPS and not accepts(LOWERERS, graph, flags, node):
            verdict = takes_loop_part(graph, flags, node)
            verdict = verdict and require(flags.fuse, "fuse=False makes no loops")
            refused[node.name] = verdict if isinstance(verdict, Refusal) else _AMONG_TORCH
    return refused


def fuse_loops(graph: Graph, flags: Flags) -> Graph:
    """Make a loop of each chain of element-wise operators that is to run in the plan."""
    found = chains(graph, partial(fits_a_loop, graph, fast_math=flags.fast_math))
    in_torch = _refusals(graph, flags, {node.name for chain in found.values() for node in chain})
    loops = {
        end: as_loop(graph, chain)
        for end, chain in found.items()
        if not any(node.name in in_torch for node in chain)
        and (len(chain) > 1 or not accepts(LOWERERS, graph, flags, chain[0]))
    }
    inside = {node.name for end in loops for node in found[end][:-1]}
    return graph.rebuilt(loops.get(n.name, n) for n in graph.nodes if n.name not in inside)


def wanted_in_tiles(graph: Graph, flags: Flags, in_torch: Collection[str]) -> set[str]:
    """The values that a kernel on tiles reads, at once or through others that keep the layout."""
    wanted: set[str] = set()
    for node in reversed(graph.nodes):
        if node.name not in in_torch and not is_matrix_product(graph, flags, node):
            tiles = LOWERERS[node.op].tiles
            if tiles is Tiles.NEEDS or (tiles is Tiles.KEEPS and node.name in wanted):
                wanted.update(node.inputs)
    return wanted


def _refusals(graph: Graph, flags: Flags, in_loops: Collection[str]) -> dict[str, Refusal]:
    refused, cheap = dict[str, Refusal](), dict[str, Node]()
    readers, out_of_order = graph.readers(), set() if flags.fast_math else _out_of_order(graph)
    for node in reversed(graph.nodes):
        verdict = node.name in in_loops or accepts(LOWERERS, graph, flags, node)
        if isinstance(verdict, Refusal):
            refused[node.name] = verdict
        elif node.name in in_loops or LOWERERS[node.op].is_cheap:
            if node.name in out_of_order and any(x.name in refused for x in readers[node.name]):
                refused[node.name] = _OUT_OF_ORDER
            else:
                cheap[node.name] = node
    makers = {node.name for node in graph.nodes}
    beside = {
        name: {*makers.intersection(node.inputs), *(reader.name for reader in readers[name])}
        for name, node in cheap.items()
    }
    for stretch in _stretches(beside):
        others = set().union(*map(beside.__getitem__, stretch)) - stretch
        work = sum(_operators_in(cheap[name]) for name in stretch)
        if others and others <= refused.keys() and work < _WORTH_TWO_COPIES:
            refused |= dict.fromkeys(stretch, _AMONG_TORCH)
    return refused


def _stretches(beside: dict[str, set[str]]) -> Iterator[set[str]]:
    """Group the nodes that are keys, so that neighbours are together."""
    unseen = set(beside)
    while unseen:
        stretch, edge = set[str](), {unseen.pop()}
        while edge:
            stretch |= edge
            edge = {other for name in edge for other in beside[name] if other in unseen}
            unseen -= edge
        yield stretch


def _operators_in(node: Node) -> int:
    return len(node.attrs["body"].nodes) if node.op == "loop" else node.op != "move"


def _out_of_order(graph: Graph) -> set[str]:
    """The values that torch keeps out of order in memory, or with gaps.

    The last bit of a later `sigmoid` may depend on that.
    """
    names: set[str] = set()
    for node in graph.nodes:
        moves = {each.op for each in node.attrs["body"].nodes} if node.op == "move" else set()
        passes_it_on = (moves or is_elementwise(node)) and not names.isdisjoint(node.inputs)
        if passes_it_on or moves - {"reshape", "concat", "pad"}:
            names.add(node.name)
    return names
