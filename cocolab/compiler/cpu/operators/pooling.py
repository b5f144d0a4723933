"""Lowers the pools."""

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.limits import takes_average_pool, takes_max_pool
from cocolab.graph import Graph, Node
from cocolab.graph.operators import windows_of
from cocolab.graph.windows import Window
from cocolab.kernels.layout import Stored, layouts_for_window
from cocolab.kernels.operators.global_pool import global_average_step
from cocolab.kernels.operators.pooling import Spans, average_step, max_pool_step


def _max_pool(cpu: CpuLowering, node: Node) -> str:
    program, (x,), windows = cpu.program, node.inputs, windows_of(node)
    reads, _ = layouts_for_window(program.layout_of(x), cpu.shape(node.name), windows, cpu.lanes)
    program.define(node.name, max_pooled(cpu, node, program.stored(x, reads), windows))
    return "pool"


def max_pooled(
    cpu: CpuLowering, node: Node, source: Stored, windows: tuple[Window, Window]
) -> Stored:
    """Add a step that pools `source` to the node's shape, and give its result."""
    reads, writes = layouts_for_window(source.layout, cpu.shape(node.name), windows, cpu.lanes)
    source, result = cpu.program.converted(source, reads), Stored.new(writes, source.coding)
    cpu.program.append(max_pool_step(windows, source, result, cpu.threads))
    return result


def _average_pool(cpu: CpuLowering, node: Node) -> str:
    """Lower an average pool, which reads its input in whatever layout that has."""
    source, result = cpu.program.stored(node.inputs[0]), cpu.program.new(node.name)
    down, across = spans_of(cpu.graph, node)
    is_global = all(
        list(spans.stop - spans.start) == list(spans.divisor) == [side]
        for spans, side in zip((down, across), source.layout.shape[2:], strict=True)
    )
    if is_global and source.layout.grid.lanes > 1:
        cpu.program.append(global_average_step(source, result, cpu.threads))
    else:
        cpu.program.append(average_step(down, across, source, result, cpu.threads))
    return "pool"


def spans_of(graph: Graph, node: Node) -> list[Spans]:
    """The rows, and then the columns, that each output of an average pool covers."""
    sizes = [graph.types[name].shape[2:] for name in (node.inputs[0], node.name)]
    if node.op == "adaptive_avg_pool2d":
        return list(map(Spans.adaptive, *sizes))
    return [
        Spans.sliding(given, made, window, count_padding=node.attrs["count_padding"])
        for given, made, window in zip(*sizes, windows_of(node), strict=True)
    ]


LOWERERS = {
    "max_pool2d": CpuLowerer(takes_max_pool, _max_pool, Tiles.NEEDS),
    "avg_pool2d": CpuLowerer(takes_average_pool, _average_pool),
    "adaptive_avg_pool2d": CpuLowerer(takes_average_pool, _average_pool),
}
