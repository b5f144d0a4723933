"""Lowers an average pool, which reads its input in whatever layout that has."""

from cocolab.compiler.cpu.program import Program
from cocolab.graph import Graph, Node
from cocolab.graph.operators import windows_of
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.global_pool import global_average_step
from cocolab.kernels.operators.pooling import Spans, average_step


def lower_average(program: Program, graph: Graph, node: Node, threads: int) -> Stored:
    source = program.stored(node.inputs[0])
    result = Stored.new(Layout.plain(graph.types[node.name].shape))
    sizes = list(zip(source.layout.shape[2:], result.layout.shape[2:], strict=True))
    if node.op == "adaptive_avg_pool2d":
        down, across = (Spans.adaptive(*size) for size in sizes)
    else:
        down, across = (
            Spans.sliding(*size, window, count_padding=node.attrs["count_padding"])
            for size, window in zip(sizes, windows_of(node), strict=True)
        )
    is_global = all(
        list(spans.stop - spans.start) == list(spans.divisor) == [side]
        for spans, (side, _) in zip((down, across), sizes, strict=True)
    )
    if is_global and source.layout.grid.lanes > 1:
        program.append(global_average_step(source, result, threads))
    else:
        program.append(average_step(down, across, source, result, threads))
    return result
