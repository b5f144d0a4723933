"""Lowers the layers that have weights to tasks: convolutions, and linear layers."""

from dataclasses import replace

import torch

from cocolab.compiler.limits import takes_convolution, takes_linear
from cocolab.compiler.lowering import Lowerer
from cocolab.compiler.opencl.buffers import Buffer, Place
from cocolab.compiler.opencl.kernels.pool_and_resize import max_pool_launch
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.compiler.opencl.tasks import Task
from cocolab.graph import Node
from cocolab.graph.operators import weighted_inputs, windows_of
from cocolab.graph.windows import Window
from cocolab.kernels.convolution.layer import Layer
from cocolab.storage import Fkw

_HALVING = (Window(taps=2, stride=2),) * 2


def _convolution(gpu: DeviceLowering, node: Node) -> str:
    program, (x, weight, _, residual) = gpu.program, weighted_inputs(node, node.inputs)
    windows = windows_of(node, gpu.graph.types[weight].shape)
    source = program.picture(x, node.attrs["padding"])
    other = program.picture(residual) if residual else None
    result = written = program.new(node.name)
    pools_apart = "pool" in node.attrs and not gpu.flags.vectorize  # a tile is one output
    if pools_apart:
        sides = map(Window.positions, windows, source.shape[2:])
        written = Buffer((*result.shape[:2], *sides)).place
    task = _task(gpu, node, windows, source, written, other)
    program.append(task)
    gpu.convolutions.append(task)
    if pools_apart:
        program.append(max_pool_launch(_HALVING, written, result, program.numbers))
    return "depthwise" if task.layer.is_depthwise else task.layer.storage


def _linear(gpu: DeviceLowering, node: Node) -> str:
    program, (x, _, _, residual) = gpu.program, weighted_inputs(node, node.inputs)
    filters, features = gpu.storages[node.name].shape
    source = program.reshaped(x, (-1, features, 1, 1))
    other = program.reshaped(residual, (-1, filters, 1, 1)) if residual else None
    program.define(node.name, Buffer(gpu.graph.types[node.name].shape).place)
    result = program.reshaped(node.name, (-1, filters, 1, 1))
    task = _task(gpu, node, (Window(), Window()), source, result, other)
    # It waits for its weights, not for its arithmetic, and its sums are too long for halves.
    program.append(replace(task, numbers=program.numbers.in_float))
    return task.layer.storage


def _task(
    gpu: DeviceLowering,
    node: Node,
    windows: tuple[Window, Window],
    source: Place,
    result: Place,
    residual: Place | None,
) -> Task:
    storage, flags = gpu.storages[node.name], gpu.flags
    layer = Layer(
        name=node.label,
        storage=storage.kind,
        weight=(*storage.shape[:2], *(window.taps for window in windows)),
        input=source.shape,
        windows=windows,
        patterns=storage.pattern_set if isinstance(storage, Fkw) else (),
        kept=storage.weight.size,
        residual=residual is not None,
        clamp=node.attrs.get("clamp"),
        pool="pool" in node.attrs and flags.vectorize,
        target="opencl",
        tile=(1, 1),
        groups=node.attrs.get("groups", 1),
    )
    name = weighted_inputs(node, node.inputs)[2]
    bias = gpu.graph.constants[name] if name else torch.zeros(storage.shape[0])
    return Task(
        layer,
        storage,
        bias.numpy(),
        source,
        result,
        residual,
        gpu.device,
        gpu.program.numbers,
        flags.for_tuning("device"),
    )


LOWERERS = {
    "conv2d": Lowerer(takes_convolution, _convolution),
    "linear": Lowerer(takes_linear, _linear),
}
