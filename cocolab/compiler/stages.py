"""The compiler: a list of passes over the graph, and then a back end."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from cocolab.compiler.cpu.formats import has_kernel, store_weights
from cocolab.compiler.cpu.guarding import guards_for
from cocolab.compiler.cpu.lowering import Lowering, Row
from cocolab.compiler.cpu.placement import fuse_loops
from cocolab.compiler.cpu.weight_cache import WeightCache
from cocolab.compiler.flags import ONLY_FOR_THE_CPU, Flags
from cocolab.compiler.opencl.device import chosen_device
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.compiler.opencl.placement import fuse_device_loops
from cocolab.compiler.opencl.records import scheduled
from cocolab.compiler.opencl.runner import DevicePlan
from cocolab.compiler.opencl.tasks import Task
from cocolab.compiler.opencl.tuner import tune as tune_on_device
from cocolab.compiler.passes.dead_channels import remove_dead_channels
from cocolab.compiler.passes.fusion import fuse
from cocolab.compiler.passes.legalise.calls import respell
from cocolab.compiler.passes.quantise.ranges import NO_RANGES, Ranges
from cocolab.compiler.passes.quantise.weights import with_rounded_weights
from cocolab.compiler.passes.sequences import (
    signals_as_pictures,
    tokens_as_pictures,
    without_recurrent_calls,
)
from cocolab.compiler.passes.widening import in_float32
from cocolab.errors import InputError
from cocolab.graph import Graph, TensorType
from cocolab.graph.folding import fold_constants
from cocolab.graph.node import is_static
from cocolab.graph.operators.sequences import SEQUENCES
from cocolab.graph.simplifier import Simplifier
from cocolab.kernels.convolution.layer import Layer
from cocolab.runtime.guard import Guard
from cocolab.runtime.own_kernel import UserKernel
from cocolab.runtime.plan import Plan, assemble
from cocolab.tuning.network import tune
from cocolab.tuning.network_timer import Network, Part
from cocolab.tuning.records import stored_grid, stored_schedule
from cocolab.tuning.report import Report
from cocolab.tuning.task import NetworkTask

LARGEST_TENSOR_BYTES = 2**36


@dataclass(frozen=True)
class Build:
    """What the compiler makes of one static graph."""

    graph: Graph  # optimised, and with only the constants that torch needs at run time
    runs: Plan | DevicePlan
    layers: list[Layer]
    rows: list[Row]
    tuning: Report
    guards: dict[str, Guard] = field(default_factory=dict)  # by the name of the value

    @property
    def plan(self) -> Plan:
        if not isinstance(self.runs, Plan):
            raise InputError(ONLY_FOR_THE_CPU)
        return self.runs


class Pass(NamedTuple):
    """One step of the compiler: a function from graph to graph, and the flags that call for it."""

    name: str
    when: Callable[[Flags], bool]
    function: Callable[[Graph, Flags, Ranges], Graph]


def _takes_sequences(flags: Flags) -> bool:
    """Whether sequences get kernels. Those have their own exp, which rounds differently."""
    return flags.fast_math and flags.vectorize and not flags.is_opencl


def _round_weights(graph: Graph, _: Flags, ranges: Ranges) -> Graph:
    return with_rounded_weights(graph.general, ranges.exact).bind(graph.input_types)


def _simplify(graph: Graph, flags: Flags, *_: Ranges) -> Graph:
    # A loop takes a GELU as it is spelled, and the arithmetic around it too.
    return Simplifier.of(flags.fast_math, without=["fuse_gelu"] if flags.fuse else [])(graph)


def _remove_dead_channels(graph: Graph, flags: Flags, *_: Ranges) -> Graph:
    """Remove them and simplify again, as a layer may take in the constant that a branch left."""
    narrower = remove_dead_channels(graph)
    return graph if narrower is graph else _simplify(narrower, flags)


def _legalise(graph: Graph, flags: Flags, *_: Ranges) -> Graph:
    return respell(graph, flags.on_the_host if flags.is_opencl else flags)


def _fuse_epilogues(graph: Graph, flags: Flags, *_: Ranges) -> Graph:
    return fuse(graph, partial(has_kernel, graph, flags.on_the_host if flags.is_opencl else flags))


def _fuse_loops(graph: Graph, flags: Flags, *_: Ranges) -> Graph:
    return (fuse_device_loops if flags.is_opencl else fuse_loops)(graph, flags)


PASSES = [
    Pass("widen_halves", lambda _: True, lambda graph, flags, _: in_float32(graph, flags)),
    Pass("round_weights", lambda flags: flags.precision == "int8", _round_weights),
    Pass("fold_constants", lambda _: True, lambda graph, *_: fold_constants(graph)),
    Pass("legalise_signals", _takes_sequences, lambda graph, *_: signals_as_pictures(graph)),
    Pass("simplify", lambda flags: flags.simplify, _simplify),
    Pass("remove_dead_channels", lambda flags: flags.simplify, _remove_dead_channels),
    Pass(
        "legalise_recurrences", _takes_sequences, lambda graph, *_: without_recurrent_calls(graph)
    ),
    Pass("legalise_tokens", _takes_sequences, lambda graph, *_: tokens_as_pictures(graph)),
    Pass("legalise_calls", lambda _: True, _legalise),
    Pass("fuse_epilogues", lambda flags: flags.fuse, _fuse_epilogues),
    Pass("fuse_loops", lambda flags: flags.fuse, _fuse_loops),
]


def stages(graph: Graph, flags: Flags, ranges: Ranges = NO_RANGES) -> Iterator[tuple[str, Graph]]:
    """Run the passes that the flags call for, and yield each one's name and result."""
    for name, when, function in PASSES:
        if when(flags):
            graph = function(graph, flags, ranges)
            yield name, graph


def optimise(graph: Graph, flags: Flags, ranges: Ranges = NO_RANGES) -> Graph:
    """Return the graph after the last pass. Earlier stages, and their weights, are not kept."""
    ((_, last),) = deque(stages(graph, flags, ranges), maxlen=1)
    return last


def build(
    graph: Graph,
    flags: Flags,
    shelf: WeightCache | None = None,
    *,
    ranges: Ranges = NO_RANGES,
    kernel: UserKernel | None = None,
) -> Build:
    """A network of sequences meets many lengths, so its builds share the weights on `shelf`."""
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
    graph = optimise(graph, flags, ranges)
    if flags.is_opencl:
        return _for_the_device(graph, flags)
    shelf = shelf if any(node.op in SEQUENCES for node in graph.nodes) else None
    storages = store_weights(graph, flags, shelf)
    lower = partial(Lowering, graph, storages, flags, ranges=ranges, kernel=kernel)
    bounds = flags.for_tuning("network")
    task = NetworkTask(graph, storages, flags.machine, flags.threads, bounds, flags.precision)
    if flags.tune and flags.vectorize:
        scheduler, grid, report = tune(task, lambda *chosen: _network(lower(*chosen)), flags.tune)
    else:
        scheduler, grid, report = stored_schedule, stored_grid(task), Report()
    lowering = lower(scheduler, grid)
    if kernel is not None and all(row.kernel != "own" for row in lowering.rows):
        raise InputError(
            "kernel= would run nothing: no 3x3 layer of stride 1, dilation 1 and one group is "
            "stored as FKW. Prune the network to patterns, or give storage='fkw'."
        )
    borrow = shelf is not None and lowering.target.runs_here
    plan = assemble(lowering.program, lowering.target, borrow=borrow, allocator=flags.allocator)
    guards = guards_for(graph, lowering.rows, ranges)
    return Build(lowering.remainder(), plan, lowering.layers, lowering.rows, report, guards)


def _for_the_device(graph: Graph, flags: Flags) -> Build:
    device = chosen_device()
    lowering = DeviceLowering(graph, store_weights(graph, flags.on_the_host), flags, device)
    program = lowering.program
    tasks = [item for item in program if isinstance(item, Task)]
    tuned, report = tune_on_device(tasks, flags.tune) if flags.tune else ({}, Report())
    chosen = {task: scheduled(task, tuned.get(task.key)) for task in tasks}
    actions = tuple(chosen[item][1] if isinstance(item, Task) else item for item in program)
    layers: list[Layer] = [task.described(*chosen[task]) for task in lowering.convolutions]
    used = {name: graph.constants[name] for name in program.tensors_used & graph.constants.keys()}
    plan = DevicePlan(device, lowering.numbers, actions)
    return Build(replace(graph, constants=used), plan, layers, lowering.rows, report)


def _network(lowering: Lowering) -> Network:
    """As the tuner sees it."""
    rows = zip(lowering.graph.nodes, lowering.rows, strict=True)
    parts = [Part(lowering.tasks.get(node.name), row.steps) for node, row in rows]
    return Network(assemble(lowering.program, lowering.target), parts)
