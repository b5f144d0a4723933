"""The compiler, as a row of stages."""

from dataclasses import dataclass
from functools import partial

from cocolab.compiler.flags import Flags
from cocolab.compiler.lowering import Lowering, Row
from cocolab.compiler.placement import fuse_loops
from cocolab.compiler.weights import has_kernel, store_weights
from cocolab.errors import InputError
from cocolab.graph import Graph, TensorType
from cocolab.graph.folding import fold_constants
from cocolab.graph.fusion import fuse
from cocolab.graph.node import is_static
from cocolab.graph.simplifier import Simplifier
from cocolab.kernels.layer import Layer
from cocolab.runtime.plan import Plan, assemble

LARGEST_TENSOR_BYTES = 2**36


@dataclass(frozen=True)
class Build:
    """What the compiler makes of one static graph."""

    graph: Graph  # optimised, and with only the constants that torch needs at run time
    plan: Plan
    layers: list[Layer]
    rows: list[Row]


def optimise(graph: Graph, flags: Flags) -> Graph:
    graph = fold_constants(graph)
    if flags.simplify:
        graph = Simplifier(fast_math=flags.fast_math)(graph)
    if flags.fuse:
        graph = fuse(graph, partial(has_kernel, graph, flags))
        graph = fuse_loops(graph, flags)
    return graph


def build(graph: Graph, flags: Flags) -> Build:
    for name, result in graph.types.items():
        if (
            isinstance(result, TensorType)
            and is_static(result)
            and result.nbytes > LARGEST_TENSOR_BYTES
        ):
            raise InputError(
                f"{name.lstrip('%')!r} would be {result}, over {LARGEST_TENSOR_BYTES >> 30} GiB of "
                "memory. Give a smaller input."
            )
    graph = optimise(graph, flags)
    lowering = Lowering(graph, store_weights(graph, flags), flags)
    plan = assemble(lowering.program, lowering.target)
    return Build(lowering.remainder(), plan, lowering.layers, lowering.rows)
