"""Decides what runs on the device. Every crossing is a transfer, so as much as can does."""

import torch

from cocolab.compiler.cpu.formats import has_kernel
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.fusion import as_loop, chains
from cocolab.compiler.passes.legalise.data_movement import kind_of_move
from cocolab.compiler.passes.legalise.elementwise import fits_a_loop
from cocolab.graph import Graph, Node
from cocolab.graph.operators import WEIGHTED, suits_a_kernel

VIEWS = ("reshape", "transpose", "slice", "expand")
AVERAGES = ("avg_pool2d", "adaptive_avg_pool2d")
_WORTH_A_TRANSFER = (*WEIGHTED, *AVERAGES, "max_pool2d", "instance_norm")


def fuse_device_loops(graph: Graph, flags: Flags) -> Graph:
    """Make a loop of each chain of element-wise operators."""
    found = chains(graph, lambda node: is_a_map(graph, flags, node))
    loops = {end: as_loop(graph, chain) for end, chain in found.items() if len(chain) > 1}
    inside = {node.name for end in loops for node in found[end][:-1]}
    return graph.rebuilt(loops.get(n.name, n) for n in graph.nodes if n.name not in inside)


def is_a_map(graph: Graph, flags: Flags, node: Node) -> bool:
    """OpenCL may round a quotient differently, or join a product and a sum into one operation."""
    is_allowed = flags.fast_math or node.op in ("add", "clamp")
    return is_allowed and fits_a_loop(graph, node, fast_math=flags.fast_math)


def nodes_on_device(graph: Graph, flags: Flags) -> set[str]:
    """The layers, and the cheap work that leads to one or follows from one."""
    able = {node.name for node in graph.nodes if _has_device_kernel(graph, flags, node)}
    wanted: set[str] = set()
    for node in reversed(graph.nodes):
        if node.name in able and (node.op in _WORTH_A_TRANSFER or node.name in wanted):
            wanted.update((node.name, *node.inputs))
    placed: set[str] = set()
    for node in graph.nodes:
        if node.name in able and (node.name in wanted or not placed.isdisjoint(node.inputs)):
            placed.add(node.name)
    return placed


def _has_device_kernel(graph: Graph, flags: Flags, node: Node) -> bool:
    if node.op in (*VIEWS, "concat"):
        types = [graph.types[name] for name in (node.name, *node.inputs)]
        return all(suits_a_kernel(kind) and kind.is_static for kind in types)
    if is_a_map(graph, flags, node):
        return graph.types[node.name].dtype == torch.float32
    is_known = node.op in (*_WORTH_A_TRANSFER, "batch_norm", "loop") or kind_of_move(graph, node)
    return bool(is_known) and has_kernel(graph, flags, node)
