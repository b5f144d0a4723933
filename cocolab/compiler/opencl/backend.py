"""OpenCL's back end: from an optimised graph to launches on a device, and to a runner for them."""

from dataclasses import dataclass, replace

from cocolab.compiler.backend import Build
from cocolab.compiler.cpu.formats import store_weights
from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict
from cocolab.compiler.lowering import accepts
from cocolab.compiler.opencl.device import chosen_device
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.compiler.opencl.operators import LOWERERS
from cocolab.compiler.opencl.placement import fuse_loops, refusals
from cocolab.compiler.opencl.program import DeviceProgram
from cocolab.compiler.opencl.records import scheduled
from cocolab.compiler.opencl.runner import DevicePlan, Runner
from cocolab.compiler.opencl.tasks import Task
from cocolab.compiler.opencl.tuner import tune
from cocolab.compiler.passes.quantise.ranges import Ranges
from cocolab.compiler.weight_cache import WeightCache
from cocolab.graph import Graph, Node
from cocolab.runtime.own_kernel import UserKernel
from cocolab.tuning.report import Report


@dataclass(frozen=True)
class OpenCl:
    """A `Backend` that generates OpenCL C, on NCHW buffers."""

    flags: Flags
    takes_sequences = False
    runs_here = True
    samples_at_once = 16  # in one launch
    takes_fewer_samples = True
    takes_moves = False  # its views are strides

    def accepts(self, graph: Graph, node: Node) -> Verdict:
        return accepts(LOWERERS, graph, self.flags, node)

    def has_epilogue(self, graph: Graph, node: Node) -> bool:
        if not self.accepts(graph, node):
            return False
        # A sum of numbers, or one that broadcasts, joins its clamp in a loop.
        shapes = {graph.types[name].shape for name in node.inputs}
        return node.op != "add" or (len(shapes) == 1 and () not in shapes)

    def fuse_loops(self, graph: Graph) -> Graph:
        return fuse_loops(graph, self.flags)

    def build(
        self, graph: Graph, cache: WeightCache | None, ranges: Ranges, kernel: UserKernel | None
    ) -> Build:
        lowering, seconds = self.lower(graph), self.flags.tune
        program = lowering.program
        tasks = [item for item in program if isinstance(item, Task)]
        tuned, report = tune(tasks, seconds) if seconds else ({}, Report())
        chosen = {task: scheduled(task, tuned.get(task.key)) for task in tasks}
        actions = tuple(chosen[item][1] if isinstance(item, Task) else item for item in program)
        return Build(
            graph=program.remainder(),
            runs=DevicePlan(lowering.device, program.numbers, actions),
            layers=[task.described(*chosen[task]) for task in lowering.convolutions],
            rows=lowering.rows,
            tuning=report,
            fresh=program.fresh_tensors(),
        )

    def lower(self, graph: Graph) -> DeviceLowering:
        """Lower an optimised graph, with its weights in the formats that the host would choose."""
        flags, device, in_torch = self.flags, chosen_device(), refusals(graph, self.flags)
        host = replace(flags, target="host", precision="float32", vectorize=True)
        storages = store_weights(graph, host, self.accepts)
        program = DeviceProgram(graph, in_torch, device.numbers(flags.precision))
        lowering = DeviceLowering(graph, flags, storages, program, device)
        lowering.lower(LOWERERS, in_torch)
        return lowering

    def runner(self, build: Build) -> Runner:
        return Runner(build.runs, build.graph.output_names)
