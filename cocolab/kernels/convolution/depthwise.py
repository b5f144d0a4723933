"""The method for depthwise convolutions, in which a filter reads one channel.

No other filter would share a copy of the input, so it is read where it lies. The register tile is
a strip of outputs, which share the lines under them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cocolab.graph.windows import Window
from cocolab.kernels.builder import Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Options, Problem, Work
from cocolab.kernels.epilogue import NO_TABLE, Epilogue
from cocolab.kernels.kernel import (
    BUSY_SUMS,
    Floats,
    Int32s,
    Int64s,
    Kernel,
    Place,
    Step,
    ceil_div,
    share_out,
)
from cocolab.kernels.layout import Stored
from cocolab.kernels.targets import Target
from cocolab.storage import Storage

_LONGEST_STRIP = 14


class DepthwiseArguments(NamedTuple):
    source: Place
    source_planes: Int64s  # where each plane that is read starts
    along_offsets: Int64s  # see `Layout.lines`
    along_masks: Int32s
    across_offsets: Int64s
    across_masks: Int32s
    result: Place
    result_stride: int
    result_pitch: int  # from one strip to the one beside it
    result_step: int  # from one output of a strip to the next
    residual: Place
    has_residual: int
    clamp: Floats
    clamped_sides: int
    bias: Floats
    weights: Floats  # [filter, tap across, tap along]
    firsts: Int32s  # the first output of each strip of a line
    strips: int
    lines: int
    filters: int
    planes: int
    chunk_planes: int
    activation: Floats = NO_TABLE
    rounding: Floats = NO_TABLE
    restoring: Floats = NO_TABLE
    sum_levels: Floats = NO_TABLE
    zero_word: int = 0  # these three are only for int8: see `scaling_arguments`
    starts: Int32s = np.zeros(0, np.int32)
    scales: Floats = NO_TABLE


@dataclass(frozen=True)
class Depthwise(Kernel):
    Arguments = DepthwiseArguments

    along: Window
    across: Window
    outputs: int
    masked: tuple[bool, ...]  # for each cell under a strip, whether it can lie off the picture
    lines_first: bool  # the order of the two loops over a plane
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def filters(self) -> int:
        """How many filters read one plane."""
        return 1

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_planes
        outer, inner = (args.lines, args.strips)[:: 1 if self.lines_first else -1]
        with (
            b.range(first, (first + args.chunk_planes).at_most(args.planes)) as plane,
            b.range(0, outer) as slow,
            b.range(0, inner) as fast,
        ):
            line, strip = (slow, fast) if self.lines_first else (fast, slow)
            start, source = args.firsts[strip], args.source + args.source_planes[plane]
            number = plane * self.filters
            weights = args.weights + number * (self.along.taps * self.across.taps)
            sums = self._start(b, args, number)
            for tap in range(self.across.taps):
                under = line * self.across.stride + tap * self.across.dilation
                taps = weights + tap * self.along.taps
                sums = self._add_line(b, args, source, under, start, taps, sums)
            values, count = self._outputs(b, args, number, sums), self.outputs
            totals = [values[f * count :][:count] for f in range(self.filters)]
            corner = line * args.result_pitch
            places = [corner + (start + n) * args.result_step for n in range(count)]
            self.epilogue.store(b, args, number, totals, places)

    def _add_line(
        self,
        b: Builder,
        args: Any,
        plane: Pointer,
        line: Int,
        start: Int,
        taps: Pointer,
        sums: Vectors,
    ) -> Vectors:
        window, sums = self.along, list(sums)
        source = b.disguise(plane + args.across_offsets[line])
        line_mask = b.load(args.across_masks + line * b.lanes)
        first, padding = start * window.stride, self._padding(b, args)
        offsets = b.disguise(args.along_offsets + first)  # or they would crowd the registers
        masks = b.disguise(args.along_masks + first * b.lanes)
        readers: dict[int, list[tuple[int, int]]] = {}
        for output, tap in np.ndindex(self.outputs, window.taps):
            cell = output * window.stride + tap * window.dilation
            readers.setdefault(cell, []).append((output, tap))
        for cell in sorted(readers):
            mask = line_mask
            if self.masked[cell]:
                mask = b.both(mask, b.load(masks + cell * b.lanes))
            value = b.keep(b.load(source + offsets[cell]), mask, padding)
            own = taps if self.filters == 1 else b.disguise(taps)  # too many to keep in registers
            for (output, tap), f in product(readers[cell], range(self.filters)):
                weight, n = own[f * window.taps * self.across.taps + tap], f * self.outputs + output
                sums[n] = self._multiply_add(b, value, b.splat(weight), sums[n])
        return sums

    def _start(self, b: Builder, args: Any, first: Int) -> Vectors:
        return [b.splat(args.bias[first])] * self.outputs

    def _padding(self, b: Builder, args: Any) -> Vector | None:
        return None

    def _multiply_add(self, b: Builder, value: Vector, weight: Vector, total: Vector) -> Vector:
        return b.multiply_add(value, weight, total)

    def _outputs(self, b: Builder, args: Any, first: Int, sums: Vectors) -> Vectors:
        return sums


class DepthwiseMethod(Method):
    name = shown_as = "depthwise"
    generator: ClassVar[type[Depthwise]] = Depthwise

    def suits(self, layer: Layer) -> bool:
        return layer.is_depthwise

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        """Strips down the rows, and then across the columns."""
        for axis, window in enumerate(layer.windows):
            for length in range(
                1 + axis, min(self.longest_strip(window, target), layer.tile[axis]) + 1
            ):
                rows, cols = (1, length) if axis else (length, 1)
                yield Schedule(rows, cols, 1, 1, window.taps, method=self.name)

    def longest_strip(self, window: Window, target: Target) -> int:
        return min(max(target.registers - 5 - window.taps, BUSY_SUMS), _LONGEST_STRIP)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        outputs, along = schedule.rows * schedule.cols, layer.windows[schedule.cols > 1]
        cells = min(along.span(outputs), outputs * along.taps)
        sums = outputs * (layer.dot.width if layer.dot else 1)
        line = max(sums, BUSY_SUMS) * along.taps + 2 * cells + 2 * BUSY_SUMS
        count = math.prod(map(ceil_div, layer.tile, (schedule.rows, schedule.cols)))
        return count * line / along.taps

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        return {"filters_first": (False, True), "chunks": problem.chunk_options}

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        """Nothing is counted, as no pruning or flag changes what a depthwise layer does."""
        return Work(0, 0)

    def generator_fields(self, layer: Layer) -> dict[str, Any]:
        """The fields that only this method's generator has."""
        return {}

    def planes(self, layer: Layer, source: Stored) -> np.ndarray:
        """The plane that each filter reads, or each few that share one."""
        return np.arange(layer.weight[0]) // (layer.weight[0] // layer.groups)

    def weights(self, layer: Layer, storage: Storage) -> tuple[np.ndarray, dict[str, Any]]:
        """The weights in the layer's shape, and the arguments that go with them."""
        return storage.to_dense(), {}

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        bias, source, result, _, threads, _ = operands
        (weight, scaling), planes = self.weights(layer, storage), self.planes(layer, source)
        schedule, filters = layer.schedule, layer.weight[0]
        assert schedule is not None
        along = int(schedule.cols > 1)
        across, outputs = 1 - along, schedule.rows * schedule.cols
        lines = [source.layout.lines(n, layer.windows[n], layer.tile[n]) for n in (along, across)]
        side, window = layer.tile[along], layer.windows[along]
        starts = np.minimum(np.arange(0, side, outputs), side - outputs)
        cells = np.add.outer(starts * window.stride, np.arange(window.span(outputs)))
        masked = tuple((lines[0][1][cells] == 0).any(axis=(0, 2)).tolist())
        windows = window.unpadded, layer.windows[across].unpadded
        kernel = self.generator(
            *windows,
            outputs,
            masked,
            lines_first=bool(along) != schedule.filters_first,
            epilogue=operands.epilogue(layer),
            **self.generator_fields(layer),
        )
        steps = result.layout.row_stride, result.layout.grid.lanes
        epilogue = operands.epilogue_arguments(layer)
        epilogue["result_pitch"] = steps[across]
        work = kernel.filters * weight[0].size * layer.tile[0] * layer.tile[1]
        chunks, chunk_planes = share_out(len(planes), work, threads, schedule.chunks)
        arguments = DepthwiseArguments(
            source.place(),
            planes * source.layout.channel_stride,
            *lines[0],
            *lines[1],
            **epilogue | scaling,
            result_step=steps[along],
            bias=np.pad(bias, (0, len(weight) - filters)),
            weights=np.ascontiguousarray(weight if along else weight.swapaxes(2, 3)),
            firsts=starts.astype(np.int32),
            strips=len(starts),
            lines=layer.tile[across],
            filters=filters,
            planes=len(planes),
            chunk_planes=chunk_planes,
        )
        return [Step(kernel, arguments, chunks)]
