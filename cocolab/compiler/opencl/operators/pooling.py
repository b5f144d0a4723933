"""Lowers the pools."""

from cocolab.compiler.limits import takes_average_pool, takes_max_pool
from cocolab.compiler.lowering import Lowerer
from cocolab.compiler.opencl.kernels.pool_and_resize import average_launch, max_pool_launch
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.graph import Node
from cocolab.graph.operators import windows_of
from cocolab.graph.operators.reductions import spans_of


def _max_pool(gpu: DeviceLowering, node: Node) -> str:
    source, result = gpu.program.picture(node.inputs[0]), gpu.program.new(node.name)
    gpu.program.append(max_pool_launch(windows_of(node), source, result, gpu.program.numbers))
    return "pool"


def _average_pool(gpu: DeviceLowering, node: Node) -> str:
    source, result = gpu.program.picture(node.inputs[0]), gpu.program.new(node.name)
    spans = spans_of(node, source.shape, result.shape)
    gpu.program.append(average_launch(spans, source, result, gpu.program.numbers))
    return "pool"


LOWERERS = {
    "max_pool2d": Lowerer(takes_max_pool, _max_pool),
    "avg_pool2d": Lowerer(takes_average_pool, _average_pool),
    "adaptive_avg_pool2d": Lowerer(takes_average_pool, _average_pool),
}
