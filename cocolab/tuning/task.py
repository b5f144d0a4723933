"""A convolution to be scheduled, or a network to be laid out, with all that speed depends on."""

import dataclasses
import json
import math
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from cocolab.graph import Graph
from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.convolution.method import Problem
from cocolab.kernels.convolution.methods import choose_schedule
from cocolab.kernels.jit.machine_code import generator_version
from cocolab.kernels.layout import Grid, Layout, grids_of
from cocolab.kernels.targets import Target, target_named
from cocolab.storage import Storage
from cocolab.support.options import Selection

_SPARSITIES_AN_OCTAVE = 8  # so layers within a tenth or so of each other's weights are alike


@dataclass(frozen=True, eq=False)
class Task(Problem):
    """A convolution to be scheduled, with the layouts of its input and its result."""

    reads: Layout
    writes: Layout

    @cached_property
    def default(self) -> Schedule:
        return choose_schedule(self)

    @cached_property
    def key(self) -> str:
        """All that speed depends on. Tasks with equal keys are tuned once, and share a record."""
        layer = self.layer
        windows = [dataclasses.astuple(window) for window in layer.windows]
        parts = {
            "layer": [layer.weight, layer.groups, layer.input, windows, layer.pool],
            "layout": [self.writes.grid, layer.tile],
            "sparsity": [layer.storage, layer.patterns, _sparsity(layer.weight, layer.kept)],
        }
        if layer.dot:
            parts["int8"] = [*dataclasses.astuple(layer.dot), layer.sum_bits]
        return _key(parts, self.target, self.threads, [self.methods, *self.flags.key])


Scheduler = Callable[[Task], Schedule]


@dataclass(frozen=True, eq=False)
class NetworkTask:
    """A network to be laid out. It is known before lowering, so a record spares a second one."""

    graph: Graph
    storages: Mapping[str, Storage]
    target: Target
    threads: int
    flags: Selection  # those that bear on the convolutions' kernels
    precision: str = "float32"

    @cached_property
    def grids(self) -> list[Grid]:
        """The grids of lanes to try: the squarest first, since their tiles have the least edge."""
        stored = (node for node in self.graph.nodes if node.name in self.storages)
        nodes = [node for node in stored if node.op in ("conv2d", "winograd2d")]
        batches = {self.graph.types[node.name].shape[0] for node in nodes}
        grids = {grid for batch in batches for grid in grids_of(self.target.lanes, batch)}
        return sorted(grids, key=lambda grid: (grid.rows + grid.cols, grid))

    @cached_property
    def key(self) -> str:
        layers: list[object] = []
        for node in self.graph.nodes:
            layers.append(node.op)
            if storage := self.storages.get(node.name):
                shapes = [self.graph.types[name].shape for name in (node.inputs[0], node.name)]
                sparsity = _sparsity(storage.shape, storage.weight.size)
                layers.append([storage.shape, *shapes, storage.kind, storage.pattern_set, sparsity])
        if self.precision != "float32":
            layers.append(self.precision)
        return _key({"network": layers}, self.target, self.threads, self.flags.key)


def _sparsity(shape: tuple[int, ...], kept: int) -> int:
    return round(_SPARSITIES_AN_OCTAVE * math.log2(math.prod(shape) / max(kept, 1)))


def _key(work: Mapping[str, Any], target: Target, threads: int, flags: object) -> str:
    machine = {
        "cpu": processor(),
        "threads": threads,
        "target": [target.name, target.cpu, target.lanes],
        "flags": flags,
        "generator": generator_version(),
    }
    return json.dumps({**work, **machine}, default=int)


@cache
def processor() -> str:
    """The processor's brand and design. Every compilation asks, so this must be quick."""
    try:
        with Path("/proc/cpuinfo").open() as facts:
            brand = next(line for line in facts if line.startswith("model name")).partition(":")[2]
    except (OSError, StopIteration):
        brand = platform.processor()
    return f"{brand.strip()} ({target_named('host').cpu})"
