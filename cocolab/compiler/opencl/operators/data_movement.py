"""Lowers views, which only change strides, and moves: concats, shuffles, resizes and pads."""

from torch import Tensor

from cocolab.compiler.cpu.operators.data_movement import taps_of
from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict, require, takes_resample, takes_types
from cocolab.compiler.lowering import Lowerer
from cocolab.compiler.opencl.kernels.pool_and_resize import resample_launch
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.compiler.pictures import are_pictures, maps_plane_to_plane
from cocolab.graph import Graph, Node
from cocolab.graph.operators import run_node


def _reshape(gpu: DeviceLowering, node: Node) -> str:
    gpu.program.define(node.name, gpu.program.reshaped(node.inputs[0], node.attrs["shape"]))
    return "view"


def _view(gpu: DeviceLowering, node: Node) -> str:
    source = gpu.program.place(node.inputs[0])
    gpu.program.define(node.name, source.viewed(lambda x: run_node(node, [x])))
    return "view"


def _concat(gpu: DeviceLowering, node: Node) -> str:
    parts, axis = [gpu.program.place(name) for name in node.inputs], node.attrs["axis"]
    result, start = gpu.program.new(node.name), 0
    for part in parts:
        gpu.program.move(part, result.viewed(Tensor.narrow, axis, start, part.shape[axis]))
        start += part.shape[axis]
    return "move"


def _takes_pad(graph: Graph, flags: Flags, node: Node) -> Verdict:
    is_of_planes = are_pictures(graph, node.name) and maps_plane_to_plane(graph, node)
    return takes_types(graph, flags, node) and require(
        is_of_planes and str(node.attrs["value"]) in ("0", "0.0"),  # not -0.0
        "its kernel puts zeros around pictures",
    )


def _resample(gpu: DeviceLowering, node: Node) -> str:
    program = gpu.program
    source, result = program.picture(node.inputs[0]), program.new(node.name)
    taps = [taps_of(gpu.graph, node, axis) for axis in (2, 3)]
    program.append(resample_launch(taps, source, result, program.numbers))
    return "move"


def _pixel_shuffle(gpu: DeviceLowering, node: Node) -> str:
    """A copy between two views of six axes."""
    source, result = gpu.program.picture(node.inputs[0]), gpu.program.new(node.name)
    (samples, _, height, width), factor = source.shape, node.attrs["factor"]
    phases = source.viewed(Tensor.view, (samples, -1, factor, factor, height, width))
    pixels = result.viewed(Tensor.view, (samples, -1, height, factor, width, factor))
    gpu.program.move(phases, pixels.viewed(Tensor.permute, (0, 1, 3, 5, 2, 4)))
    return "move"


LOWERERS = {
    "resample": Lowerer(takes_resample, _resample, is_cheap=True),
    "pad": Lowerer(_takes_pad, _resample, is_cheap=True),
    "pixel_shuffle": Lowerer(takes_types, _pixel_shuffle, is_cheap=True),
    "concat": Lowerer(takes_types, _concat, is_cheap=True),
    "reshape": Lowerer(takes_types, _reshape, is_cheap=True),
    **dict.fromkeys(("transpose", "slice", "expand"), Lowerer(takes_types, _view, is_cheap=True)),
}
