"""The compiler, as a row of stages."""

from dataclasses import dataclass
from functools import partial

from cocolab.compiler.flags import Flags
from cocolab.compiler.lowering import Lowering, Row
from cocolab.compiler.placement import fuse_loops
from cocolab.compiler.respelling import respell
from cocolab.compiler.weights import has_kernel, store_weights
from cocolab.errors import InputError
from cocolab.graph import Graph, TensorType
from cocolab.graph.folding import fold_constants
from cocolab.graph.fusion import fuse
from cocolab.graph.node import is_static
from cocolab.graph.simplifier import Simplifier
from cocolab.kernels.layer import Layer
from cocolab.runtime.plan import Plan, assemble
from cocolab.tuning.records import stored_schedule
from cocolab.tuning.rehearsal import Network, Part
from cocolab.tuning.report import Report
from cocolab.tuning.task import Scheduler
from cocolab.tuning.tuner import tune

LARGEST_TENSOR_BYTES = 2**36


@dataclass(frozen=True)
class Build:
    """What the compiler makes of one static graph."""

    graph: Graph  # optimised, and with only the constants that torch needs at run time
    plan: Plan
    layers: list[Layer]
    rows: list[Row]
    tuning: Report


def optimise(graph: Graph, flags: Flags) -> Graph:
    graph = fold_constants(graph)
    if flags.simplify:
        # A loop takes a GELU as it is spelled, and the arithmetic around it too.
        graph = Simplifier.of(flags.fast_math, without=["fuse_gelu"] if flags.fuse else [])(graph)
    graph = respell(graph, flags)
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
    lower = partial(Lowering, graph, store_weights(graph, flags), flags)
    scheduler: Scheduler = stored_schedule
    report = Report()
    if flags.tune:
        scheduler, report = tune(lambda scheduler: _network(lower(scheduler)), flags.tune)
    lowering = lower(scheduler)
    plan = assemble(lowering.program, lowering.target)
    return Build(lowering.remainder(), plan, lowering.layers, lowering.rows, report)


def _network(lowering: Lowering) -> Network:
    """As the tuner sees it."""
    rows = zip(lowering.graph.nodes, lowering.rows, strict=True)
    parts = [Part(lowering.tasks.get(node.name), row.steps) for node, row in rows]
    return Network(assemble(lowering.program, lowering.target), parts)
