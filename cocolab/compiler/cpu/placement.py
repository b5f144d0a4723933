"""Decides what runs in the plan and what in torch, where either could.

Every crossing between the two is a copy. So cheap work goes where its neighbours are.
"""

from collections.abc import Collection, Sequence
from functools import partial

from cocolab.compiler.cpu.formats import has_kernel, is_matrix_product
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.fusion import as_loop, chains
from cocolab.compiler.passes.legalise.data_movement import MOVES, pictures_of
from cocolab.compiler.passes.legalise.elementwise import fits_a_loop
from cocolab.graph import Graph, Node
from cocolab.graph.operators import is_elementwise

# The time for a pass of arithmetic over a tensor, and for a bare copy of it.
_PASS, _COPY = 5, 3
_MAPS, _VIEWS = ("add", "clamp"), ("reshape", "transpose")
_MAKE_TILES = ("conv2d", "max_pool2d", "attention", "normalise", "instance_norm", *MOVES)


class Placement:
    """Call `place` for each node in order. The `undecided` ones may yet become loops."""

    def __init__(self, graph: Graph, flags: Flags, undecided: Collection[str] = ()) -> None:
        self._graph, self._flags = graph, flags
        self._in_plan: set[str] = set()
        self._in_torch: set[str] = set()
        self._in_tiles: set[str] = set()
        # Either way a result costs a copy: out of the arena, or into fresh memory.
        self._plan_reads, self._torch_reads = set(graph.output_names), set(graph.output_names)
        self.wanted_in_tiles: set[str] = set()
        for node in reversed(graph.nodes):
            self._note_reads(node, is_undecided=node.name in undecided)

    def place(self, node: Node) -> bool:
        """Whether the node runs in the plan."""
        in_plan = has_kernel(self._graph, self._flags, node) and self._suits_its_neighbours(node)
        (self._in_plan if in_plan else self._in_torch).add(node.name)
        keeps_tiles = node.op in (*_MAPS, "batch_norm", "loop") and self._in_tiles & {*node.inputs}
        if in_plan and (self._works_on_tiles(node) or keeps_tiles):
            self._in_tiles.add(node.name)
        return in_plan

    def pays(self, loop: Node) -> bool:
        """Whether a loop, with the copies that it needs, is as quick as its operators in torch."""
        graph, types = self._graph, self._graph.types
        computed = [name for name in loop.inputs if name not in graph.constants]
        wide = {name for name in computed if types[name].size == types[loop.name].size}
        copies = len(wide - self._in_plan) + (loop.name in self._torch_reads)
        spared = len(wide & self._in_plan) + (loop.name in self._plan_reads)
        return _PASS + _COPY * copies <= _PASS * len(loop.attrs["body"].nodes) + _COPY * spared

    def _works_on_tiles(self, node: Node) -> bool:
        return node.op in _MAKE_TILES and not is_matrix_product(self._graph, self._flags, node)

    def _suits_its_neighbours(self, node: Node) -> bool:
        if node.op in MOVES:  # it may also come after a conversion that its reader needs anyway
            types, pictures = self._graph.types, pictures_of(node)
            grows = types[node.name].size >= types[pictures[0]].size
            is_wanted = grows and node.name in self.wanted_in_tiles
            return is_wanted or not self._in_tiles.isdisjoint(pictures)
        if node.op == "reshape":
            return node.inputs[0] not in self._in_torch
        if node.op == "transpose":  # it is free only where the layout has to change anyway
            is_wanted = node.name in self.wanted_in_tiles or "of_tokens" in node.attrs
            return is_wanted or node.inputs[0] in self._in_tiles
        if node.op in _MAPS and self._in_torch.issuperset(node.inputs):
            return node.name in self._plan_reads or node.name not in self._torch_reads
        return True

    def _note_reads(self, node: Node, *, is_undecided: bool) -> None:
        is_kernel = has_kernel(self._graph, self._flags, node)
        if node.op in MOVES and node.name not in self.wanted_in_tiles:
            is_kernel = False  # it follows its input, and is no reason to put that in tiles
        if is_kernel and node.op in _VIEWS:  # whoever reads it reads its input
            for reads in (self._plan_reads, self._torch_reads):
                reads.update(node.inputs if node.name in reads else ())
        elif not (is_undecided or (is_kernel and node.op in _MAPS)):
            (self._plan_reads if is_kernel else self._torch_reads).update(node.inputs)
        passes_it_on = node.op in (*_MAPS, "batch_norm", "loop") or is_undecided
        if (is_kernel and self._works_on_tiles(node)) or (
            passes_it_on and node.name in self.wanted_in_tiles
        ):
            self.wanted_in_tiles.update(node.inputs)


def fuse_loops(graph: Graph, flags: Flags) -> Graph:
    """Make a loop of each chain of element-wise operators, where that pays."""
    fits = partial(fits_a_loop, graph, fast_math=flags.fast_math)
    turned = set() if flags.fast_math else _transposed(graph)
    found = chains(graph, lambda node: node.name not in turned and fits(node))
    members = {node.name for chain in found.values() for node in chain}
    placement, nodes = Placement(graph, flags, members), []
    for node in graph.nodes:
        if node.name in members and node.name not in found:
            continue  # it runs when the last of its chain does
        for each in _loop_or_chain(graph, flags, placement, found.get(node.name)) or [node]:
            placement.place(each)
            nodes.append(each)
    return graph.rebuilt(nodes)


def _loop_or_chain(
    graph: Graph, flags: Flags, placement: Placement, chain: Sequence[Node] | None
) -> Sequence[Node] | None:
    if chain is None or (len(chain) == 1 and has_kernel(graph, flags, chain[0])):
        return chain
    loop = as_loop(graph, chain)
    return [loop] if placement.pays(loop) else chain


def _transposed(graph: Graph) -> set[str]:
    """What torch keeps out of order in memory. A loop would put it in order.

    The last bit of a later `sigmoid` may depend on that order.
    """
    names: set[str] = set()
    for node in graph.nodes:
        passes_it_on = is_elementwise(node) or node.op in ("slice", "reshape", "expand")
        if node.op == "transpose" or (passes_it_on and not names.isdisjoint(node.inputs)):
            names.add(node.name)
    return names
