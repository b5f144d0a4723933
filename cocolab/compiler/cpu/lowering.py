"""From an optimised graph to a program of steps, with torch for whatever has no kernel."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cocolab.compiler.cpu.formats import is_matrix_product, other_methods, suits_own_kernel
from cocolab.compiler.cpu.operators.data_movement import lower_move
from cocolab.compiler.cpu.operators.elementwise import lower_loop
from cocolab.compiler.cpu.operators.pairs import pairs_in
from cocolab.compiler.cpu.operators.pooling import lower_average
from cocolab.compiler.cpu.operators.sequences import SequenceSteps
from cocolab.compiler.cpu.placement import Placement
from cocolab.compiler.cpu.program import Program
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.legalise.data_movement import MOVES
from cocolab.compiler.passes.quantise.ranges import NO_RANGES, Ranges, ranges_by_node
from cocolab.graph import Graph, Node, TensorType, node_flops
from cocolab.graph.folding import scale_and_shift
from cocolab.graph.operators import UNBOUNDED, weighted_inputs, windows_of
from cocolab.graph.operators.sequences import SEQUENCES
from cocolab.graph.windows import Window
from cocolab.kernels.convolution.int8.scheduling import suits_int8
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.convolution.methods import convolution_steps
from cocolab.kernels.convolution.pairs import Member, in_a_pair, pair_steps
from cocolab.kernels.convolution.plain_steps import plain_steps
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Grid, Layout, Stored, layouts_for_window
from cocolab.kernels.operators.elementwise import map_step
from cocolab.kernels.operators.instance_norm import instance_norm_step
from cocolab.kernels.operators.matrix import matrix_step
from cocolab.kernels.operators.pooling import max_pool_step
from cocolab.runtime.own_kernel import UserKernel, own_step
from cocolab.storage import Fkw, Storage
from cocolab.tuning.task import Scheduler, Task

_HALVING = Window(taps=2, stride=2)


class Row(NamedTuple):
    """One line of `explain()`."""

    name: str
    op: str
    kernel: str
    precision: str  # of its arithmetic
    flops: int
    bytes: int
    index_bytes: int
    fused: str
    output: str
    steps: int  # of the plan, with the conversions of layout that the layer needs


class Lowering:
    """Lowers the whole graph as it is made."""

    def __init__(
        self,
        graph: Graph,
        storages: dict[str, Storage],
        flags: Flags,
        scheduler: Scheduler,
        grid: Grid | None = None,  # for the convolutions to prefer; other layers follow them
        *,
        ranges: Ranges = NO_RANGES,
        kernel: UserKernel | None = None,
    ) -> None:
        self._scheduler, self._grid, self.tasks = scheduler, grid, dict[str, Task]()
        self.graph, self.storages, self.flags = graph, storages, flags
        self.target, self.lanes = flags.machine, flags.machine.lanes
        self.program = Program(graph, flags.threads)
        self._sequences = SequenceSteps(self.program, graph, storages, self.lanes, flags.threads)
        self.placement = Placement(graph, flags)
        self._ranges, self._kernel = ranges_by_node(graph, ranges), kernel
        self._in_int8: set[str] = set()
        self._paired = pairs_in(graph, storages, flags)
        self._waiting: dict[str, tuple[Member, str]] = {}  # the first of a pair, and its input
        self.layers: list[Layer] = []
        self.rows: list[Row] = []
        self._counted: set[str] = set()
        for node in graph.nodes:
            before = len(self.program)
            lowered = self._lower(node)
            steps = sum(isinstance(item, Step) for item in self.program[before:])
            self.rows.append(self._row(node, lowered, steps))
        for name in graph.output_names:
            self.program.need_tensor(name)

    def remainder(self) -> Graph:
        """The graph without the weights that the plan now holds."""
        used = self.program.tensors_used()
        return replace(
            self.graph, constants={n: t for n, t in self.graph.constants.items() if n in used}
        )

    def _lower(self, node: Node) -> str:
        """Add the node to the program, and name its kernel."""
        if not self.placement.place(node):
            self.program.call_torch(node)
            return "torch"
        if node.op == "transpose":
            self.program.define_transposed(node.name, node.inputs[0], tuple(node.attrs["order"]))
            return "view"
        if node.op in SEQUENCES:
            self.program.define(node.name, getattr(self._sequences, node.op)(node))
            return self.storages[node.name].kind if node.op == "recurrence" else node.op
        if node.name in self._paired or self._paired.intersection(node.inputs):
            self._half_of_pair(node)
            return self.storages[node.name].kind
        if self._kernel is not None and suits_own_kernel(node, self.storages.get(node.name)):
            self.program.define(node.name, self._own_convolution(node))
            return "own"
        op = "linear" if is_matrix_product(self.graph, self.flags, node) else node.op
        kernel, lower = {
            "conv2d": ("", self._convolution),
            "linear": ("", self._linear),
            "batch_norm": ("map", self._batch_norm),
            "instance_norm": ("instance_norm", self._instance_norm),
            "clamp": ("map", self._sum),
            "add": ("map", self._sum),
            "loop": ("loop", self._loop),
            "max_pool2d": ("pool", self._max_pool),
            "avg_pool2d": ("pool", self._average_pool),
            "adaptive_avg_pool2d": ("pool", self._average_pool),
            "reshape": ("view", self._reshape),
            **dict.fromkeys(MOVES, ("move", self._move)),
        }[op]
        self.program.define(node.name, lower(node))
        if op == "conv2d" and (schedule := self.layers[-1].schedule):
            kernel = schedule.method if schedule.method in ("depthwise", "winograd") else ""
        return kernel or self.storages[node.name].kind

    def _convolution(self, node: Node) -> Stored:
        x, _, _, residual = weighted_inputs(node, node.inputs)
        storage, threads = self.storages[node.name], self.flags.threads
        windows = windows_of(node, storage.shape)
        samples, _, *sides = self.graph.types[x].shape
        shape = (samples, storage.shape[0], *map(Window.positions, windows, sides))
        current = self.program.layout_of(x)
        reads, writes = layouts_for_window(current, shape, windows, self.lanes, self._grid)
        layer = self._scheduled(node, self._layer(node, writes), reads, writes)
        self.layers.append(layer)
        source = self.program.stored(x, reads)
        other = self.program.stored(residual, writes) if residual else None
        pooled = layer.schedule is not None and layer.schedule.pool
        result = Stored.new(self._halved(writes) if pooled else writes)
        bias = self._bias(node)
        if layer.schedule:
            self.program += convolution_steps(layer, storage, bias, source, result, other, threads)
        else:
            self.program += plain_steps(layer, storage, bias, source, result, threads)
            if other or layer.clamp:
                result = self._map(node, [result, other] if other else [result])
        if layer.pool and not pooled:
            return self._pool_largest(node, result, (_HALVING, _HALVING))
        return result

    def _own_convolution(self, node: Node) -> Stored:
        x, _, _, residual = weighted_inputs(node, node.inputs)
        storage, source = self.storages[node.name], self.program.plain(x)
        assert self._kernel is not None and isinstance(storage, Fkw)
        samples, _, *sides = source.layout.shape
        sides = list(map(Window.positions, windows_of(node, storage.shape), sides))
        result = Stored.new(Layout.plain((samples, storage.shape[0], *sides)))
        self.layers.append(layer := self._layer(node, result.layout))
        others = [self.program.plain(residual)] if residual else []
        step = own_step(self._kernel, layer, storage, self._bias(node), source, result)
        self.program.append(step)
        if others or layer.clamp:
            result = self._map(node, [result, *others])
        return self._pool_largest(node, result, (_HALVING, _HALVING)) if layer.pool else result

    def _half_of_pair(self, node: Node) -> None:
        """The first waits for the second, which has the steps of both."""
        first, x = self._waiting.pop(node.inputs[0], (None, node.inputs[0]))
        reads = self._any_tiles(x)
        writes = replace(reads, shape=self.graph.types[node.name].shape)
        self.layers.append(in_a_pair(self._layer(node, writes), self.target))
        member = Member(self.layers[-1], self.storages[node.name], self._bias(node))
        if first is None:
            self._waiting[node.name] = member, x
        else:
            source = self.program.stored(x, reads)
            self.program.define(node.name, result := Stored.new(writes))
            self.program += pair_steps((first, member), source, result, self.flags.threads)

    def _any_tiles(self, name: str) -> Layout:
        """For the input of a node that works in any tiles."""
        current, windows = self.program.layout_of(name), (Window(), Window())
        return layouts_for_window(current, current.shape, windows, self.lanes, self._grid)[0]

    def _layer(self, node: Node, writes: Layout) -> Layer:
        storage = self.storages[node.name]
        return Layer(
            name=node.label,
            storage=storage.kind,
            weight=storage.shape,
            input=self.graph.types[node.inputs[0]].shape,
            windows=windows_of(node, storage.shape),
            patterns=storage.pattern_set if isinstance(storage, Fkw) else (),
            kept=storage.weight.size,
            residual="residual" in node.attrs,
            clamp=node.attrs.get("clamp"),
            pool="pool" in node.attrs,
            target=self.target.name,
            tile=writes.tile,
            groups=node.attrs["groups"],
        )

    def _scheduled(self, node: Node, layer: Layer, reads: Layout, writes: Layout) -> Layer:
        flags, storage = self.flags, self.storages[node.name]
        if not flags.vectorize:
            return layer
        methods = other_methods(flags, storage)
        known = self._ranges.get(node.name)
        if known and not known.is_too_coarse and suits_int8(layer, storage, self.target, methods):
            layer = replace(layer, dot=self.target.dot, levels=known.levels)
            self._in_int8.add(node.name)
        task = self.tasks[node.name] = Task(
            layer,
            storage,
            reads,
            writes,
            self.target,
            flags.threads,
            methods,
            flags.for_tuning("layer"),
        )
        return replace(layer, schedule=self._scheduler(task))

    @staticmethod
    def _halved(layout: Layout) -> Layout:
        samples, channels, height, width = layout.shape
        tile = layout.tile[0] // 2, layout.tile[1] // 2
        return Layout((samples, channels, height // 2, width // 2), layout.grid, tile)

    def _linear(self, node: Node) -> Stored:
        x, _, _, residual = weighted_inputs(node, node.inputs)
        shape = self.graph.types[node.name].shape
        result = Stored.new(Layout.plain(shape))
        other = self.program.plain(residual).place() if residual else None
        places = self.program.plain(x).place(), result.place(), other
        weights = self.storages[node.name], self._bias(node)
        clamp, samples = node.attrs.get("clamp", UNBOUNDED), math.prod(shape) // len(weights[1])
        self.program += [
            matrix_step(*weights, clamp, samples, places, self.lanes, self.flags.threads)
        ]
        return result

    def _bias(self, node: Node) -> np.ndarray:
        bias = weighted_inputs(node, node.inputs)[2]
        zeros = np.zeros(self.storages[node.name].shape[0], np.float32)
        values = zeros if bias is None else self.graph.constants[bias].numpy()
        if known := self._ranges.get(node.name):
            return values + np.array(known.shifts, np.float32)
        return values

    def _sum(self, node: Node) -> Stored:
        layout = self.program.layout_of(node.inputs[0])
        return self._map(node, [self.program.stored(name, layout) for name in node.inputs])

    def _loop(self, node: Node) -> Stored:
        plain = node.name not in self.placement.wanted_in_tiles
        machine = self.lanes, self.flags.threads
        return lower_loop(self.program, self.graph, node, *machine, wanted_plain=plain)

    def _move(self, node: Node) -> Stored:
        return lower_move(self.program, self.graph, node, self.lanes, self.flags.threads)

    def _batch_norm(self, node: Node) -> Stored:
        statistics = [self.graph.constants[name] for name in node.inputs[1:]]
        affine = torch.stack(scale_and_shift(statistics, node.attrs["eps"]), dim=1).numpy()
        return self._map(node, [self.program.stored(node.inputs[0])], affine)

    def _instance_norm(self, node: Node) -> Stored:
        x, *affine, residual = weighted_inputs(node, node.inputs)
        source = self.program.stored(x, self._any_tiles(x))
        other = self.program.stored(residual, source.layout) if residual else None
        result, weights = Stored.new(source.layout), [self.graph.constants[n] for n in affine]
        settings = [w.numpy() for w in weights], node.attrs["eps"], node.attrs.get("clamp")
        self.program += [instance_norm_step(*settings, source, result, other, self.flags.threads)]
        return result

    def _map(self, node: Node, sources: list[Stored], affine: np.ndarray | None = None) -> Stored:
        result, clamp = Stored.new(sources[0].layout), node.attrs.get("clamp", UNBOUNDED)
        self.program += [map_step(sources, result, clamp, affine, self.lanes, self.flags.threads)]
        return result

    def _max_pool(self, node: Node) -> Stored:
        (x,), windows, shape = node.inputs, windows_of(node), self.graph.types[node.name].shape
        reads, _ = layouts_for_window(self.program.layout_of(x), shape, windows, self.lanes)
        return self._pool_largest(node, self.program.stored(x, reads), windows)

    def _pool_largest(self, node: Node, source: Stored, windows: tuple[Window, Window]) -> Stored:
        shape = self.graph.types[node.name].shape
        reads, writes = layouts_for_window(source.layout, shape, windows, self.lanes)
        source, result = self.program.converted(source, reads), Stored.new(writes)
        self.program += [max_pool_step(windows, source, result, self.flags.threads)]
        return result

    def _average_pool(self, node: Node) -> Stored:
        return lower_average(self.program, self.graph, node, self.flags.threads)

    def _reshape(self, node: Node) -> Stored:
        return Stored(self.program.plain(node.inputs[0]).buffer, Layout.plain(node.attrs["shape"]))

    def _row(self, node: Node, kernel: str, steps: int) -> Row:
        storage, result = self.storages.get(node.name), self.graph.types[node.name]
        raw = set(node.inputs[:1] + node.inputs[2:] if storage else node.inputs) - self._counted
        self._counted |= raw
        nbytes = sum(self.graph.constants[n].nbytes for n in raw if n in self.graph.constants)
        is_int8 = node.name in self._in_int8
        in_kernel = "int8" if is_int8 else "float32"
        if storage and is_int8:  # a byte for each weight, and a scale for each filter
            nbytes += 4 * storage.shape[0] - 3 * storage.weight.size
        return Row(
            name=node.label,
            op=node.attrs.get("spelled", node.op),
            kernel=kernel,
            precision=precision_of(self.graph, node) if kernel == "torch" else in_kernel,
            flops=node.attrs.get("flops") or node_flops(self.graph, node),
            bytes=nbytes + (storage.nbytes if storage else 0),
            index_bytes=storage.index_bytes if storage else 0,
            fused=" ".join(fused_into(node)) if kernel != "torch" and node.op != "clamp" else "",
            output="" if result is None or isinstance(result, list | tuple) else str(result),
            steps=steps,
        )


def precision_of(graph: Graph, node: Node) -> str:
    """The type of the floats that a node works on; or if it has none, of what else it does."""
    kinds = (graph.types[name] for name in (node.name, *node.inputs))
    dtypes = [kind.dtype for kind in kinds if isinstance(kind, TensorType)]
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return str((*floats, *dtypes, torch.float32)[0]).removeprefix("torch.")


def fused_into(node: Node) -> list[str]:
    if node.op == "loop":
        return [part for inner in node.attrs["body"].nodes for part in _parts(inner)]
    is_relu = node.attrs.get("clamp") == (0, math.inf)
    parts = [part for part in ("residual", "clamp", "pool") if part in node.attrs]
    return ["relu" if part == "clamp" and is_relu else part for part in parts]


def _parts(node: Node) -> list[str]:
    """What to call an operator inside a loop: `silu` for `aten.silu.default`."""
    own = [] if node.op == "clamp" else [node.op.split(".")[1] if "." in node.op else node.op]
    return own + fused_into(node)
