"""One convolution to be scheduled, with all that its speed depends on."""

import dataclasses
import json
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from cocolab.kernels.layer import Layer, Schedule
from cocolab.kernels.layout import Layout
from cocolab.kernels.machine_code import generator_version
from cocolab.kernels.scheduling import choose_schedule
from cocolab.kernels.targets import Target, target_named
from cocolab.storage import Storage

_SPARSITIES_AN_OCTAVE = 8  # so layers within a tenth or so of each other's weights are alike


@dataclass(frozen=True, eq=False)
class Task:
    layer: Layer  # as yet without a schedule
    storage: Storage
    reads: Layout
    writes: Layout
    target: Target
    threads: int
    methods: tuple[str, ...]  # those that may stand in for the direct one
    reorder: bool
    reuse_loads: bool

    @cached_property
    def default(self) -> Schedule:
        flags = {"reorder": self.reorder, "reuse_loads": self.reuse_loads}
        return choose_schedule(self.layer, self.target, methods=self.methods, **flags)

    @cached_property
    def key(self) -> str:
        """Tasks with equal keys are tuned once, and share a record."""
        layer, target = self.layer, self.target
        windows = [dataclasses.astuple(window) for window in layer.windows]
        octaves = math.log2(math.prod(layer.weight) / max(layer.kept, 1))
        parts = {
            "layer": [layer.weight, layer.groups, layer.input, windows, layer.pool],
            "layout": [self.writes.grid, layer.tile],
            "sparsity": [layer.storage, layer.patterns, round(_SPARSITIES_AN_OCTAVE * octaves)],
            "cpu": processor(),
            "threads": self.threads,
            "target": [target.name, target.cpu, target.lanes],
            "flags": [self.methods, self.reorder, self.reuse_loads],
            "generator": generator_version(),
        }
        return json.dumps(parts, default=int)


Scheduler = Callable[[Task], Schedule]


@cache
def processor() -> str:
    """Its brand and its design. Every compilation asks, so this must be quick."""
    try:
        with Path("/proc/cpuinfo").open() as facts:
            brand = next(line for line in facts if line.startswith("model name")).partition(":")[2]
    except (OSError, StopIteration):
        brand = platform.processor()
    return f"{brand.strip()} ({target_named('host').cpu})"
