"""Lowers views, which only change strides, and moves: concats, shuffles, resizes and pads."""

from torch import Tensor

from cocolab.compiler.cpu.operators.data_movement import taps_of
from cocolab.compiler.limits import takes_move, takes_types
from cocolab.compiler.lowering import Lowerer
from cocolab.compiler.moves import MOVES, kind_of_move
from cocolab.compiler.opencl.kernels.pool_and_resize import resample_launch
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.graph import Node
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


def _move(gpu: DeviceLowering, node: Node) -> str:
    program = gpu.program
    source, result = program.picture(node.inputs[0]), program.new(node.name)
    if kind_of_move(gpu.graph, node) == "resample":
        taps = [taps_of(gpu.graph, node, axis) for axis in (2, 3)]
        program.append(resample_launch(taps, source, result, program.numbers))
    else:  # a pixel shuffle is a copy between two views of six axes
        (samples, _, height, width), factor = source.shape, result.shape[2] // source.shape[2]
        phases = source.viewed(Tensor.view, (samples, -1, factor, factor, height, width))
        pixels = result.viewed(Tensor.view, (samples, -1, height, factor, width, factor))
        program.move(phases, pixels.viewed(Tensor.permute, (0, 1, 3, 5, 2, 4)))
    return "move"


LOWERERS = dict.fromkeys(MOVES, Lowerer(takes_move, _move, is_cheap=True)) | {
    "concat": Lowerer(takes_types, _concat, is_cheap=True),
    "reshape": Lowerer(takes_types, _reshape, is_cheap=True),
    **dict.fromkeys(("transpose", "slice", "expand"), Lowerer(takes_types, _view, is_cheap=True)),
}
