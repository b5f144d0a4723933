"""Lowers embeddings, and the other lookups whose indices are computed."""

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering
from cocolab.compiler.limits import carries_types
from cocolab.compiler.passes.legalise.lookups import Lookup
from cocolab.graph import Node
from cocolab.graph.pieces import strides_of
from cocolab.kernels.operators.gather import Index, gather_step


def _gather(cpu: CpuLowering, node: Node) -> str:
    lookup: Lookup = node.attrs["lookup"]
    program, name = cpu.program, node.inputs[lookup.data]
    sides, table = cpu.shape(name), cpu.graph.constants.get(name)
    steps = strides_of(sides)
    data = program.plain(name).place() if table is None else table.float().contiguous().numpy()
    indices = [
        Index(program.plain(node.inputs[n]).place(0, start), own, sides[axis], steps[axis])
        for axis, n, own, start in lookup.picks
    ]
    walk = data, lookup.strides, indices, program.new(node.name).place(), lookup.shape
    program.append(gather_step(*walk, cpu.lanes, cpu.threads, from_the_end=lookup.from_the_end))
    return "gather"


LOWERERS = {"gather": CpuLowerer(carries_types, _gather)}
