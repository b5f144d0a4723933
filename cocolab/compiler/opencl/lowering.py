"""From an optimised graph to launches, with torch for whatever has no kernel."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cocolab.compiler.cpu.lowering import Row, fused_into, precision_of
from cocolab.compiler.cpu.operators.data_movement import taps_of
from cocolab.compiler.flags import Flags
from cocolab.compiler.opencl.buffers import Buffer, Place
from cocolab.compiler.opencl.device import USUAL_GROUP, Device
from cocolab.compiler.opencl.kernels import pool_and_resize
from cocolab.compiler.opencl.kernels.elementwise import Operand, map_launch
from cocolab.compiler.opencl.kernels.instance_norm import instance_norm_launch
from cocolab.compiler.opencl.launch import Launch
from cocolab.compiler.opencl.placement import AVERAGES, VIEWS, is_a_map, nodes_on_device
from cocolab.compiler.opencl.program import Program
from cocolab.compiler.opencl.tasks import Task
from cocolab.compiler.passes.fusion import as_loop
from cocolab.compiler.passes.legalise.data_movement import kind_of_move
from cocolab.compiler.passes.legalise.elementwise import Read, formula_of
from cocolab.graph import Graph, Node, node_flops
from cocolab.graph.folding import scale_and_shift
from cocolab.graph.operators import UNBOUNDED, WEIGHTED, run_node, weighted_inputs, windows_of
from cocolab.graph.windows import Window
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.operators.loop import Instruction
from cocolab.kernels.operators.pooling import Spans
from cocolab.storage import Fkw, Storage

_HALVING = Window(taps=2, stride=2)
_SCALE_AND_SHIFT = [Instruction("fma", (0, 1, 2))]


class DeviceLowering:
    """Lowers the whole graph as it is made. Its layers stay tasks, which still need schedules."""

    def __init__(self, graph: Graph, storages: dict[str, Storage], flags: Flags, device: Device):
        self._graph, self._storages, self._flags, self._device = graph, storages, flags, device
        self.numbers = device.numbers(flags.precision)
        on_device = nodes_on_device(graph, flags.on_the_host)
        self.program = Program(graph, on_device, self.numbers)
        self.convolutions: list[Task] = []
        self.rows: list[Row] = []
        self._counted: set[str] = set()
        for node in graph.nodes:
            before, kernel = len(self.program), "torch"
            if node.name in on_device:
                kernel = self._lower(node)
            else:
                self.program.call_torch(node)
            steps = sum(isinstance(item, Launch | Task) for item in self.program[before:])
            self.rows.append(self._row(node, kernel, steps))
        for name in graph.output_names:
            self.program.need_tensor(name)

    def _lower(self, node: Node) -> str:
        """Add the node to the program, and name its kernel."""
        if node.op in WEIGHTED:
            return self._convolution(node) if node.op == "conv2d" else self._linear(node)
        if is_a_map(self._graph, self._flags, node):
            self._loop(as_loop(self._graph, [node]))
            return "map" if node.op in ("add", "clamp") else "loop"
        kernel, lower = {
            **dict.fromkeys(VIEWS, ("view", self._view)),
            **dict.fromkeys(AVERAGES, ("pool", self._average)),
            "max_pool2d": ("pool", self._max_pool),
            "batch_norm": ("map", self._batch_norm),
            "instance_norm": ("instance_norm", self._instance_norm),
            "loop": ("loop", self._loop),
            "concat": ("move", self._concat),
        }.get(node.op, ("move", self._move))
        lower(node)
        return kernel

    def _convolution(self, node: Node) -> str:
        x, weight, _, residual = weighted_inputs(node, node.inputs)
        windows = windows_of(node, self._graph.types[weight].shape)
        source = self.program.picture(x, node.attrs["padding"])
        other = self.program.picture(residual) if residual else None
        result = written = self.program.new(node.name)
        pools_apart = "pool" in node.attrs and not self._flags.vectorize  # a tile is one output
        if pools_apart:
            sides = map(Window.positions, windows, source.shape[2:])
            written = Buffer((*result.shape[:2], *sides)).place
        task = self._task(node, windows, source, written, other)
        self.program.append(task)
        self.convolutions.append(task)
        if pools_apart:
            self.program += [
                pool_and_resize.max_pool_launch((_HALVING,) * 2, written, result, self.numbers)
            ]
        return "depthwise" if task.layer.is_depthwise else task.layer.storage

    def _linear(self, node: Node) -> str:
        x, _, _, residual = weighted_inputs(node, node.inputs)
        filters, features = self._storages[node.name].shape
        source = self.program.reshaped(x, (-1, features, 1, 1))
        other = self.program.reshaped(residual, (-1, filters, 1, 1)) if residual else None
        self.program.define(node.name, Buffer(self._graph.types[node.name].shape).place)
        result = self.program.reshaped(node.name, (-1, filters, 1, 1))
        task = self._task(node, (Window(), Window()), source, result, other)
        # It waits for its weights, not for its arithmetic, and its sums are too long for halves.
        self.program.append(replace(task, numbers=self.numbers.in_float))
        return task.layer.storage

    def _task(
        self,
        node: Node,
        windows: tuple[Window, Window],
        source: Place,
        result: Place,
        residual: Place | None,
    ) -> Task:
        storage, flags = self._storages[node.name], self._flags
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
        bias = self._graph.constants[name] if name else torch.zeros(storage.shape[0])
        return Task(
            layer,
            storage,
            bias.numpy(),
            source,
            result,
            residual,
            self._device,
            self.numbers,
            flags.for_tuning("device"),
        )

    def _view(self, node: Node) -> None:
        if node.op == "reshape":
            place = self.program.reshaped(node.inputs[0], node.attrs["shape"])
        else:
            place = self.program.place(node.inputs[0]).viewed(lambda x: run_node(node, [x]))
        self.program.define(node.name, place)

    def _loop(self, node: Node) -> None:
        def operand_for(read: Read | float) -> Operand:
            if isinstance(read, float):
                return read
            if read.name in self._graph.constants:
                return (
                    self._graph.constants[read.name].float().numpy(force=True).reshape(read.shape)
                )
            return self.program.reshaped(read.name, read.shape)

        reads, instructions = formula_of(self._graph, node.attrs["body"])
        self._map(node, instructions, list(map(operand_for, reads)))

    def _batch_norm(self, node: Node) -> None:
        source = self.program.place(node.inputs[0])
        statistics = [self._graph.constants[name] for name in node.inputs[1:]]
        by_channel = (1, -1, *[1] * (len(source.shape) - 2))
        affine = scale_and_shift(statistics, node.attrs["eps"])
        self._map(
            node, _SCALE_AND_SHIFT, [source, *(t.numpy().reshape(by_channel) for t in affine)]
        )

    def _map(self, node: Node, instructions: list[Instruction], operands: list[Operand]) -> None:
        result = self.program.new(node.name)
        self.program.append(map_launch(instructions, operands, result, self.numbers))

    def _instance_norm(self, node: Node) -> None:
        x, *affine, residual = weighted_inputs(node, node.inputs)
        other = self.program.picture(residual) if residual else None
        places = self.program.picture(x), self.program.new(node.name), other
        weights = np.stack([self._graph.constants[name].numpy() for name in affine])
        settings = weights, node.attrs["eps"], node.attrs.get("clamp", UNBOUNDED)
        launch = partial(instance_norm_launch, *settings, places, self.numbers)
        # The code is the same for any size of work-group, and the driver says how large one may be.
        items, *_ = self._device.group_of(replace(launch(USUAL_GROUP), group=None))
        self.program.append(launch(items))

    def _max_pool(self, node: Node) -> None:
        places = self.program.picture(node.inputs[0]), self.program.new(node.name)
        self.program.append(
            pool_and_resize.max_pool_launch(windows_of(node), *places, self.numbers)
        )

    def _average(self, node: Node) -> None:
        source, result = self.program.picture(node.inputs[0]), self.program.new(node.name)
        sizes = source.shape[2:], result.shape[2:]
        if node.op == "adaptive_avg_pool2d":
            spans = list(map(Spans.adaptive, *sizes))
        else:
            axes = zip(*sizes, windows_of(node), strict=True)
            spans = [Spans.sliding(*a, count_padding=node.attrs["count_padding"]) for a in axes]
        self.program.append(pool_and_resize.average_launch(spans, source, result, self.numbers))

    def _concat(self, node: Node) -> None:
        parts, axis = [self.program.place(name) for name in node.inputs], node.attrs["axis"]
        result, start = self.program.new(node.name), 0
        for part in parts:
            self.program.move(part, result.viewed(Tensor.narrow, axis, start, part.shape[axis]))
            start += part.shape[axis]

    def _move(self, node: Node) -> None:
        source, result = self.program.picture(node.inputs[0]), self.program.new(node.name)
        if kind_of_move(self._graph, node) == "resample":
            taps = [taps_of(self._graph, node, axis) for axis in (2, 3)]
            self.program.append(pool_and_resize.resample_launch(taps, source, result, self.numbers))
            return
        # A pixel shuffle is a copy between two views of six axes.
        (samples, _, height, width), factor = source.shape, result.shape[2] // source.shape[2]
        phases = source.viewed(Tensor.view, (samples, -1, factor, factor, height, width))
        pixels = result.viewed(Tensor.view, (samples, -1, height, factor, width, factor))
        self.program.move(phases, pixels.viewed(Tensor.permute, (0, 1, 3, 5, 2, 4)))

    def _row(self, node: Node, kernel: str, steps: int) -> Row:
        graph, storage = self._graph, self._storages.get(node.name)
        raw = set(node.inputs[:1] + node.inputs[2:] if storage else node.inputs) - self._counted
        self._counted |= raw
        index_bytes = storage.index_bytes if storage else 0
        weights = storage.weight.size * self.numbers.dtype.itemsize if storage else 0
        others = sum(graph.constants[name].nbytes for name in raw & graph.constants.keys())
        result = graph.types[node.name]
        return Row(
            name=node.label,
            op=node.op,
            kernel=kernel,
            precision=precision_of(graph, node) if kernel == "torch" else self._flags.precision,
            flops=node.attrs.get("flops") or node_flops(graph, node),
            bytes=weights + index_bytes + others,
            index_bytes=index_bytes,
            fused=" ".join(fused_into(node)) if kernel != "torch" and node.op != "clamp" else "",
            output="" if result is None or isinstance(result, list | tuple) else str(result),
            steps=steps,
        )
