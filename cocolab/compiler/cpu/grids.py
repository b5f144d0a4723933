"""Chooses the grid of lanes that a network's convolutions prefer, where tuning has chosen none."""

import math
from collections.abc import Mapping

from cocolab.compiler.cpu.formats import other_methods
from cocolab.compiler.flags import Flags
from cocolab.graph import Graph, Node, node_flops
from cocolab.kernels.convolution.winograd.method import WinogradMethod
from cocolab.kernels.layout import Grid, grids_of
from cocolab.storage import Storage

_MOST = 0.6  # of the FLOPs
_WINOGRADS_DENSITY = {"float32": 1 / 3, "int8": 1 / 6}  # below it, a sparse kernel is quicker


def usual_grid(graph: Graph, convolutions: Mapping[str, Storage], flags: Flags) -> Grid | None:
    """The squarest grid, if Winograd's method is likely to do most of the work.

    A layer by itself would take a narrow grid to spare a few lanes, as 2x8 for 14x14 pixels. But
    squares of 4x4 outputs fit its flat tiles badly.
    """

    def is_for_winograd(node: Node) -> bool:
        storage = convolutions[node.name]
        return (
            storage.shape[2:] == (3, 3)
            and {*node.attrs["stride"], *node.attrs["dilation"], node.attrs["groups"]} == {1}
            and storage.weight.size > _WINOGRADS_DENSITY[flags.precision] * math.prod(storage.shape)
            and WinogradMethod.name in other_methods(flags, storage)
        )

    nodes = [node for node in graph.nodes if node.name in convolutions]
    its_work = sum(node_flops(graph, node) for node in nodes if is_for_winograd(node))
    if its_work <= _MOST * sum(node_flops(graph, node) for node in nodes):
        return None
    return min(grids_of(flags.machine.lanes, 1), key=lambda grid: grid.rows + grid.cols)
