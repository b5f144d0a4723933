"""A layer to be run on a device: the schedules that it may have, and its launch under each."""

import dataclasses
import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cocolab.compiler.opencl.buffers import Place
from cocolab.compiler.opencl.device import Device, power_of_two_from
from cocolab.compiler.opencl.kernels.convolution import Convolution, Schedule
from cocolab.compiler.opencl.kernels.packing import Packed, pack, taps_of
from cocolab.compiler.opencl.launch import (
    Argument,
    Image,
    Launch,
    Local,
    Reads,
    Table,
    Writes,
    integers,
)
from cocolab.compiler.opencl.precision import Numbers
from cocolab.errors import InputError
from cocolab.graph.operators import UNBOUNDED
from cocolab.graph.windows import Pair
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.kernel import ceil_div
from cocolab.storage import Dense, Fkw, Storage
from cocolab.support.options import Selection

MOST_SUMS, LARGEST_GROUP = 64, 256  # in a work-item's registers; work-items
_USUAL_TILE = {"rows": 2, "cols": 4, "filters": 4}


@dataclass(frozen=True)
class DeviceLayer(Layer):
    """A layer on a device. Its `tile` is a work-item's, and `source` is its OpenCL C."""

    schedule: Schedule | None = None  # type: ignore[assignment]
    numbers: Numbers = field(default_factory=Numbers)
    source: str = field(default="", repr=False)

    def __str__(self) -> str:
        return super().__str__().partition("\nsource: ")[0] + "\n"


@dataclass(frozen=True, eq=False)
class Task:
    """A layer that needs a schedule. A linear one is a 1x1 convolution of one-pixel pictures."""

    layer: Layer
    storage: Storage
    bias: np.ndarray
    source: Place  # with a margin for the padding
    result: Place
    residual: Place | None
    device: Device
    numbers: Numbers
    flags: Selection

    @cached_property
    def key(self) -> str:
        """The key of its tuning record, which tasks share even if their zeros lie elsewhere."""
        layer = self.layer
        return json.dumps(
            {
                "device": [self.device.name, self.device.driver],
                "numbers": dataclasses.astuple(self.numbers),
                "layer": [layer.storage, layer.weight, layer.input, layer.groups, layer.pool],
                "windows": [dataclasses.astuple(window) for window in layer.windows],
                "patterns": [len(layer.patterns), len(layer.patterns[0]) if layer.patterns else 0],
                "kept": round(2 * math.log2(max(1, layer.kept))),
                "flags": self.flags.key,
            }
        )

    @cached_property
    def options(self) -> dict[str, tuple[Any, ...]]:
        """The values that each part of a schedule may have."""
        (height, width), count = self.outputs, self.layer.weight[0]
        least, most = 2 if self.layer.pool else 1, 8 if self.flags.vectorize else 1
        filters: tuple[int, ...] = (self.storage.height,)
        if isinstance(self.storage, Dense):  # a row may not span two groups
            span = count // self.layer.groups if self.layer.groups > 1 else 0
            filters = tuple(n for n in _powers(1, min(count, most)) if span % n == 0)
        largest = min(LARGEST_GROUP, self.device.group_size)
        tiles = self.result.shape[0] * height * width
        return {
            "rows": _powers(least, min(height, most, 4)),
            "cols": _powers(least, min(width, most)),
            "filters": filters,
            "group_tiles": _powers(1, min(power_of_two_from(tiles), largest)),
            "group_filters": _powers(1, min(power_of_two_from(count), largest)),
            "weights": ("global", "constant", "local"),
            "inputs": ("buffer", "image"),
        }

    @cached_property
    def default(self) -> Schedule:
        """The untuned schedule.

        A work-group takes as many tiles as there are, and more filters only to fill up.
        """
        rows, cols, filters = (
            max(n for n in self.options[part] if n <= usual) for part, usual in _USUAL_TILE.items()
        )
        schedule = Schedule(rows, cols, filters, 1, 1)
        tiles = power_of_two_from(math.prod(self._tiles(schedule)))
        members = power_of_two_from(ceil_div(self.layer.weight[0], filters))
        empty = Launch(
            "convolve", *self._kernel(schedule, _NOTHING), self.numbers, (tiles, members)
        )
        group_tiles, group_filters = self.device.group_of(empty)
        return replace(schedule, group_tiles=group_tiles, group_filters=group_filters)

    def allows(self, schedule: Schedule) -> bool:
        """Whether its launch can be made. The device has the last word on that launch."""
        parts = dataclasses.asdict(schedule).items()
        return (
            all(v in self.options[p] and type(v) is type(self.options[p][0]) for p, v in parts)
            and schedule.rows * schedule.cols * schedule.filters <= MOST_SUMS
            and schedule.group_tiles * schedule.group_filters <= LARGEST_GROUP
        )

    def launch(self, schedule: Schedule) -> Launch:
        shape = self.layer.weight[2:], schedule.filters, schedule.group_filters
        packed = pack(self.storage, *shape, reorder=self.flags.reorder)
        items = math.prod(self._tiles(schedule)), len(packed.firsts)
        group = schedule.group_tiles, schedule.group_filters
        return Launch("convolve", *self._kernel(schedule, packed), self.numbers, items, group)

    def described(self, schedule: Schedule, launch: Launch) -> DeviceLayer:
        layer = DeviceLayer(**vars(self.layer), numbers=self.numbers, source=launch.source)
        return replace(layer, schedule=schedule, tile=(schedule.rows, schedule.cols))

    @property
    def outputs(self) -> Pair:
        """The rows and columns that are computed, before any pool."""
        _, _, height, width = self.result.shape
        return (2 * height, 2 * width) if self.layer.pool else (height, width)

    def _tiles(self, schedule: Schedule) -> tuple[int, ...]:
        """The number of tiles, by sample, down and across."""
        return self.result.shape[0], *map(ceil_div, self.outputs, (schedule.rows, schedule.cols))

    def _kernel(self, schedule: Schedule, packed: Packed) -> tuple[list[str], dict[str, Argument]]:
        layer, (samples, down, across) = self.layer, self._tiles(schedule)
        kernel = Convolution(
            taps_of(self.storage, layer.weight[2:]),
            layer.windows,
            schedule,
            self.numbers,
            is_dense=isinstance(self.storage, Dense),
            pool=layer.pool,
            switches=isinstance(self.storage, Fkw) and not self.flags.reorder,
            reuse_loads=self.flags.reuse_loads,
        )
        padding = layer.windows[0].before * self.source.strides[2] + layer.windows[1].before
        residual, (low, high) = self.residual or self.source, layer.clamp or UNBOUNDED
        memory = "constant" if schedule.weights == "constant" else "global"
        arguments: dict[str, Argument] = {
            "source": (Image if schedule.inputs == "image" else Reads)(self.source.buffer),
            **replace(self.source, start=self.source.start - padding).arguments("source"),
            "result": Writes(self.result.buffer),
            **self.result.arguments("result"),
            "residual": Reads(residual.buffer),
            **residual.arguments("residual"),
            "has_residual": int(self.residual is not None),
            "weights": Table(self._as_stored(packed.weights), memory),
            "offsets": integers(self._offsets(packed.columns)),
            "bounds": integers(packed.bounds),
            "firsts": integers(packed.firsts),
            "biases": Table(np.ascontiguousarray(self.bias)),
            "low": float(low),
            "high": float(high),
            "filters": layer.weight[0],
            "group_filters": layer.weight[0] // layer.groups,
            "group_channels": layer.weight[1],
            "height": self.outputs[0],
            "width": self.outputs[1],
            "tiles": samples * down * across,
            "tiles_down": down,
            "tiles_across": across,
        }
        if kernel.switches:
            arguments["patterns"] = integers(packed.patterns if packed.patterns is not None else [])
        if not self.flags.reuse_loads:
            arguments["zero"] = 0
        if schedule.weights == "local":
            turns = int(np.diff(packed.bounds[:: kernel.runs]).max())
            size = len(kernel.patterns[0]) * schedule.filters * schedule.group_filters
            arguments["staged"] = Local(max(1, turns) * size)
        return kernel.body(), arguments

    def _offsets(self, columns: np.ndarray) -> np.ndarray:
        """The distance from the corner of a window to where each entry starts."""
        (_, channels, height, width), (down, across) = self.layer.weight, self.layer.windows
        channel, y, x = np.indices((channels, height, width)).reshape(3, -1)
        _, plane, row, _ = self.source.strides
        return (channel * plane + y * down.dilation * row + x * across.dilation)[columns]

    def _as_stored(self, weights: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                return np.ascontiguousarray(weights, self.numbers.dtype)
        except FloatingPointError:
            raise InputError(
                f"Layer {self.layer.name!r} has a weight over 65,504, which float16 cannot hold. "
                "Use precision='float32'."
            ) from None


_NOTHING = Packed(*[np.zeros(0, np.int64)] * 4)


def _powers(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << n for n in range(most.bit_length()) if 1 << n >= least)
