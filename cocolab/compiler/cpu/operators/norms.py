"""Lowers the norms of pictures."""

import torch

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.cpu.operators.elementwise import mapped
from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict, require, takes_batch_norm, takes_group_norm
from cocolab.graph import Graph, Node
from cocolab.graph.folding import scale_and_shift
from cocolab.graph.operators import weighted_inputs
from cocolab.kernels.operators.group_norm import group_norm_steps


def _batch_norm(cpu: CpuLowering, node: Node) -> str:
    statistics = [cpu.graph.constants[name] for name in node.inputs[1:]]
    affine = torch.stack(scale_and_shift(statistics, node.attrs["eps"]), dim=1).numpy()
    cpu.program.define(node.name, mapped(cpu, node, [cpu.program.stored(node.inputs[0])], affine))
    return "map"


def _takes_group_norm(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return takes_group_norm(graph, flags, node) and require(
        flags.vectorize, "it has no kernel for vectorize=False"
    )


def _group_norm(cpu: CpuLowering, node: Node) -> str:
    program, (x, *affine, residual) = cpu.program, weighted_inputs(node, node.inputs)
    name, activation, second = cpu.take_follower(node) or (node.name, None, None)
    residual = residual or second
    source = program.stored(x, cpu.any_tiles(x))
    other = program.stored(residual, source.layout) if residual else None
    result = program.new(name, source.layout)
    settings = list(map(cpu.array, affine)), node.attrs["eps"], node.attrs.get("clamp")
    program += group_norm_steps(
        node.attrs["groups"], *settings, source, result, other, activation, cpu.threads
    )
    return node.attrs["spelled"]


LOWERERS = {
    "batch_norm": CpuLowerer(takes_batch_norm, _batch_norm, Tiles.KEEPS),
    "group_norm": CpuLowerer(_takes_group_norm, _group_norm, Tiles.NEEDS),
}
