"""Chooses the grid of lanes that a network's convolutions prefer, where tuning has chosen none."""

import math
from collections.abc import Mapping

from cocolab.compiler.cpu.formats import other_methods
from cocolab.compiler.flags import Flags
from cocolab.graph import Graph, Node, node_flops
from cocolab.graph.node import Shape
from cocolab.graph.operators import windows_of
from cocolab.graph.windows import Window
from cocolab.kernels.convolution.winograd.method import WinogradMethod
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layout import Grid, grids_of
from cocolab.storage import Storage

_MOST = 0.6  # of the FLOPs
_COLOURS = 3
_WINOGRADS_DENSITY = {"float32": 1 / 3, "int8": 1 / 6}  # below it, a sparse kernel is quicker


def usual_grid(graph: Graph, convolutions: Mapping[str, Storage], flags: Flags) -> Grid | None:
    """The squarest grid, if Winograd's method is likely to do most of the work.

    A layer by itself would take a narrow grid to spare a few lanes, as 2x8 for 14x14 pixels. But
    squares of 4x4 outputs fit its flat tiles badly.
    """
    nodes = [node for node in graph.nodes if node.name in convolutions]
    if not _is_mostly_winograd(graph, nodes, convolutions, flags):
        return None
    return min(grids_of(flags.machine.lanes, 1), key=lambda grid: grid.rows + grid.cols)


def int8_grids(graph: Graph, convolutions: Mapping[str, Storage], flags: Flags) -> dict[str, Grid]:
    """A grid for each layer by the size of its pictures, if some sizes are for Winograd's method.

    Codes are quick to move, so each size takes the grid that leaves the fewest lanes idle. At
    56x56 pixels, that is 2x8: it has 14 vectors of squares, where 4x4 has 16.
    """
    nodes = [node for node in graph.nodes if node.name in convolutions]
    by_size: dict[Shape, list[Node]] = {}
    for node in nodes:
        windows, sides = windows_of(node, convolutions[node.name].shape), _sides_read(graph, node)
        by_size.setdefault(tuple(map(Window.positions, windows, sides)), []).append(node)
    grids, squares = dict[str, Grid](), set[int]()
    for size, own in by_size.items():
        is_pruned_so = any(node.op == "winograd2d" for node in own)
        square = 4 if is_pruned_so or _is_mostly_winograd(graph, own, convolutions, flags) else 1
        grid = _snuggest(size, square, flags.machine.lanes)
        grids |= dict.fromkeys((node.name for node in own), grid)
        squares.add(square)
    if len(nodes) > 1 and convolutions[nodes[0].name].shape[1] <= _COLOURS:
        grids[nodes[0].name] = grids[nodes[1].name]  # a stem's input is converted in any case
    return grids if 4 in squares else {}


def _sides_read(graph: Graph, node: Node) -> Shape:
    return graph.types[node.inputs[0]].shape[2:]


def _snuggest(size: Shape, square: int, lanes: int) -> Grid:
    """The grid whose tiles have the fewest such squares, and of those the squarest."""

    def rank(grid: Grid) -> tuple[int, int]:
        squares = map(ceil_div, size, (grid.rows * square, grid.cols * square))
        return math.prod(squares), grid.rows + grid.cols

    return min(grids_of(lanes, 1), key=rank)


def _is_mostly_winograd(
    graph: Graph, nodes: list[Node], convolutions: Mapping[str, Storage], flags: Flags
) -> bool:
    def is_for_winograd(node: Node) -> bool:
        storage = convolutions[node.name]
        return (
            storage.shape[2:] == (3, 3)
            and {*node.attrs["stride"], *node.attrs["dilation"], node.attrs["groups"]} == {1}
            and storage.weight.size > _WINOGRADS_DENSITY[flags.precision] * math.prod(storage.shape)
            and WinogradMethod.name in other_methods(flags, storage)
        )

    its_work = sum(node_flops(graph, node) for node in nodes if is_for_winograd(node))
    return bool(its_work) and its_work > _MOST * sum(node_flops(graph, node) for node in nodes)
