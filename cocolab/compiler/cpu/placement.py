"""Decides what runs in the plan and what in torch, where either could.

Every crossing between the two is a copy. So cheap work goes where its neighbours are.
"""

from collections.abc import Collection, Sequence
from functools import cached_property, partial

import torch

from cocolab.compiler.cpu.formats import is_matrix_product
from cocolab.compiler.cpu.lowering import Tiles
from cocolab.compiler.cpu.operators import LOWERERS
from cocolab.compiler.flags import Flags
from cocolab.compiler.formulas import IN_LOOPS, fits_a_loop
from cocolab.compiler.limits import Refusal, Verdict, require, takes_loop_part
from cocolab.compiler.lowering import accepts
from cocolab.compiler.moves import pictures_of
from cocolab.compiler.passes.fusion import as_loop, chains
from cocolab.graph import Graph, Node
from cocolab.graph.operators import is_elementwise

# The time for a pass of arithmetic over a tensor, and for a bare copy of it.
_PASS, _COPY = 5, 3
_OUT_OF_ORDER = "a loop would reorder it in memory, which fast_math=False forbids"
_GIVES_BOOL = "a loop gives float32, and none takes in this comparison"


class Placement:
    """Places nodes one by one, in order. The `undecided` ones may yet become loops."""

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

    def refusals(self) -> dict[str, Refusal]:
        """Place the whole graph, and give the nodes that run in torch, by name."""
        refused = {}
        for node in self._graph.nodes:
            if isinstance(verdict := self.place(node), Refusal):
                is_left_out = node.op in IN_LOOPS and not self._accepts(node)
                refused[node.name] = self._why_in_no_loop(node) if is_left_out else verdict
        return refused

    def place(self, node: Node) -> Verdict:
        """Whether the node runs in the plan."""
        in_plan, tiles = self._accepts(node) and self._suits_neighbours(node), self._tiles(node)
        (self._in_plan if in_plan else self._in_torch).add(node.name)
        keeps_tiles = tiles is Tiles.KEEPS and self._in_tiles & {*node.inputs}
        if in_plan and (tiles in (Tiles.NEEDS, Tiles.MOVES) or keeps_tiles):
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

    def _accepts(self, node: Node) -> Verdict:
        return accepts(LOWERERS, self._graph, self._flags, node)

    def _tiles(self, node: Node) -> Tiles:
        tiles = LOWERERS[node.op].tiles if node.op in LOWERERS else Tiles.IGNORES
        if tiles is Tiles.KEEPS:  # even if it is refused, since it may become part of a loop
            return tiles
        has_kernel = self._accepts(node) and not is_matrix_product(self._graph, self._flags, node)
        return tiles if has_kernel else Tiles.IGNORES

    def _suits_neighbours(self, node: Node) -> Verdict:
        lowerer, is_wanted = LOWERERS[node.op], node.name in self.wanted_in_tiles
        if "of_tokens" in node.attrs:  # a sequence's layers are all around it
            return True
        if lowerer.tiles is Tiles.MOVES:
            types, pictures = self._graph.types, pictures_of(node)
            # It may also come after a conversion that its reader needs anyway.
            grows = types[node.name].size >= types[pictures[0]].size
            return require(
                (grows and is_wanted) or not self._in_tiles.isdisjoint(pictures),
                "its input is not in tiles, and converting it would cost more than torch does",
            )
        if lowerer.tiles is Tiles.RESHAPES:
            return require(node.inputs[0] not in self._in_torch, "its input comes from torch")
        if lowerer.tiles is Tiles.TRANSPOSES:
            return require(
                is_wanted or node.inputs[0] in self._in_tiles,
                "a transpose is free only where the layout changes, and here it does not",
            )
        if lowerer.is_cheap and self._in_torch.issuperset(node.inputs):
            return require(
                node.name in self._plan_reads or node.name not in self._torch_reads,
                "torch makes its inputs and reads its result, and it is not worth two copies",
            )
        return True

    def _note_reads(self, node: Node, *, is_undecided: bool) -> None:
        """Note where the node would like its inputs. Its readers have been noted already."""
        tiles, is_wanted = self._tiles(node), node.name in self.wanted_in_tiles
        # A move follows its input, and is by itself no reason to put that in tiles.
        is_kernel = self._accepts(node) and (tiles is not Tiles.MOVES or is_wanted)
        if tiles in (Tiles.RESHAPES, Tiles.TRANSPOSES):  # whoever reads a view reads its input
            for reads in (self._plan_reads, self._torch_reads):
                reads.update(node.inputs if node.name in reads else ())
        elif not (is_undecided or (is_kernel and LOWERERS[node.op].is_cheap)):
            (self._plan_reads if is_kernel else self._torch_reads).update(node.inputs)
        passes_it_on = tiles in (Tiles.KEEPS, Tiles.MOVES) or is_undecided
        if tiles is Tiles.NEEDS or (passes_it_on and is_wanted):
            self.wanted_in_tiles.update(node.inputs)

    def _why_in_no_loop(self, node: Node) -> Refusal:
        """Why `fuse_loops` left an element-wise operator to torch."""
        graph, flags = self._graph, self._flags
        return (
            takes_loop_part(graph, flags, node)
            and require(flags.fuse, "fuse=False makes no loops")
            and require(flags.fast_math or node.name not in self._out_of_order, _OUT_OF_ORDER)
            and require(graph.types[node.name].dtype == torch.float32, _GIVES_BOOL)
            and Refusal("a loop would cost more in copies to and from torch than it would save")
        )

    @cached_property
    def _out_of_order(self) -> set[str]:
        return _transposed(self._graph)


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
    if chain is None or (len(chain) == 1 and accepts(LOWERERS, graph, flags, chain[0])):
        return chain
    loop = as_loop(graph, chain)
    return [loop] if placement.pays(loop) else chain


def _transposed(graph: Graph) -> set[str]:
    """The values that torch keeps out of order in memory. A loop would put it in order.

    The last bit of a later `sigmoid` may depend on that order.
    """
    names: set[str] = set()
    for node in graph.nodes:
        passes_it_on = is_elementwise(node) or node.op in ("slice", "reshape", "expand")
        if node.op == "transpose" or (passes_it_on and not names.isdisjoint(node.inputs)):
            names.add(node.name)
    return names
