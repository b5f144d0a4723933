"""Lowers loops, and element-wise operators that stand alone, to one launch each."""

import torch

from cocolab.compiler.flags import Flags
from cocolab.compiler.formulas import IN_LOOPS, Read, formula_of
from cocolab.compiler.limits import (
    ROUNDS_DIFFERENTLY,
    Verdict,
    always,
    require,
    takes_loop_part,
    takes_types,
)
from cocolab.compiler.lowering import Lowerer
from cocolab.compiler.opencl.kernels.elementwise import Operand, map_launch
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.compiler.passes.fusion import as_loop
from cocolab.graph import Graph, Node
from cocolab.graph.operators.elementwise import INTEGERS

# OpenCL may round a quotient differently, or join a product and a sum into one operation.
_EXACT = ("add", "clamp")


def fits_a_map(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """Whether the node can be part of an element-wise kernel."""
    is_allowed = flags.fast_math or node.op in _EXACT
    kinds = (graph.types[name] for name in (node.name, *node.inputs))
    return (
        takes_loop_part(graph, flags, node)
        and (all(kind.dtype not in INTEGERS for kind in kinds) or takes_types(graph, flags, node))
        and require(is_allowed, ROUNDS_DIFFERENTLY)
    )


def gives_floats(graph: Graph, node: Node) -> bool:
    return graph.types[node.name].dtype == torch.float32


def _takes_alone(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return fits_a_map(graph, flags, node) and require(
        gives_floats(graph, node), "a loop gives float32, not bool"
    )


def _alone(gpu: DeviceLowering, node: Node) -> str:
    _loop(gpu, as_loop(gpu.graph, [node]))
    return "map" if node.op in _EXACT else "loop"


def _loop(gpu: DeviceLowering, node: Node) -> str:
    graph, program = gpu.graph, gpu.program

    def operand_for(read: Read | float) -> Operand:
        if isinstance(read, float):
            return read
        if read.name in graph.constants:
            return graph.constants[read.name].float().numpy(force=True).reshape(read.shape)
        return program.reshaped(read.name, read.shape)

    reads, instructions = formula_of(graph, node.attrs["body"])
    operands = list(map(operand_for, reads))
    program.append(map_launch(instructions, operands, program.new(node.name), program.numbers))
    return "loop"


LOWERERS = {
    "loop": Lowerer(always, _loop, is_cheap=True),
    **dict.fromkeys(IN_LOOPS, Lowerer(_takes_alone, _alone, is_cheap=True)),
}
