"""Runs a network's launches on the device, with torch for the operators between them."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from cocolab.compiler.opencl.buffers import Buffer, Place
from cocolab.compiler.opencl.device import Device
from cocolab.compiler.opencl.launch import Argument, Image, Launch, Local, Reads, Table, Writes
from cocolab.compiler.opencl.precision import Numbers
from cocolab.graph import Node
from cocolab.graph.operators import run_checked
from cocolab.kernels.kernel import ceil_div
from cocolab.measure.timing import Clock
from cocolab.runtime.executor import checked_array, last_uses

_MOST_ELEMENTS = 2**31 - 1  # kernels count in `int`


class Upload(NamedTuple):
    name: str
    place: Place


class Download(NamedTuple):
    name: str
    place: Place


Action = Launch | Upload | Download | Node


@dataclass(frozen=True, eq=False)
class DevicePlan:
    device: Device
    numbers: Numbers
    actions: tuple[Action, ...]


class _Ready(NamedTuple):
    """A launch with its arguments set."""

    kernel: Any
    items: tuple[int, ...]
    group: tuple[int, ...]
    held: list[Any]  # a kernel does not keep its arguments alive


class Runner:
    """A plan with its memory on the device. Threads that call `run` at once take turns."""

    def __init__(self, plan: DevicePlan, results: Collection[str]) -> None:
        self.plan, self._device, self._cl = plan, plan.device, plan.device.cl
        self._turn, self._used_bytes = threading.Lock(), 0
        self._finished_with = last_uses(list(map(_tensors_of, plan.actions)), results)
        with self._device.reporting():
            self._memory = self._allocate(plan.actions)
            launches = (action for action in plan.actions if isinstance(action, Launch))
            self._ready = {launch: self._prepare(launch) for launch in launches}

    def run(
        self,
        values: dict[str, Any],
        moments: list[float] | None = None,
        clock: Clock = time.perf_counter,
    ) -> dict[str, Any]:
        """From the inputs and torch's constants by name, to the results by name.

        `moments` receives the time by `clock` at which each action ended, so each is waited for.
        """
        with self._device.reporting(), self._turn:
            for action, finished in zip(self.plan.actions, self._finished_with, strict=True):
                match action:
                    case Launch():
                        self._enqueue(action)
                    case Upload(name, place):
                        self._upload(checked_array(name, place.shape, values[name]), place)
                    case Download(name, place):
                        values[name] = torch.from_numpy(self._download(place))
                    case Node():
                        values[action.name] = run_checked(
                            action, [values[n] for n in action.inputs]
                        )
                for name in finished:
                    del values[name]
                if moments is not None:
                    self._device.queue.finish()
                    moments.append(clock())
        return values

    def repeat(self, times: int) -> None:
        """Run only the launches, on whatever the device's memory holds, for the tuner to time."""
        with self._device.reporting(), self._turn:
            for launch in list(self._ready) * times:
                self._enqueue(launch)
            self._device.queue.finish()

    def _enqueue(self, launch: Launch) -> None:
        kernel, items, group, _ = self._ready[launch]
        self._cl.enqueue_nd_range_kernel(self._device.queue, kernel, items, group)

    def _upload(self, array: np.ndarray, place: Place) -> None:
        framed = np.zeros(place.buffer.size, self.plan.numbers.dtype)
        with np.errstate(over="ignore"):  # what no half can hold is infinite, as on the device
            np.copyto(place.within(framed), array)
        self._cl.enqueue_copy(self._device.queue, self._memory[place.buffer], framed)

    def _download(self, place: Place) -> np.ndarray:
        framed = np.empty(place.buffer.size, self.plan.numbers.dtype)
        self._cl.enqueue_copy(self._device.queue, framed, self._memory[place.buffer])
        inside = place.within(framed)
        return inside.astype(np.float32, order="C", copy=inside.size != framed.size)

    def _allocate(self, actions: Sequence[Action]) -> Mapping[Buffer, Any]:
        """Give each buffer memory, reusing that of one which nothing will read again."""
        uses = list(map(_buffers_of, actions))
        memory: dict[Buffer, Any] = {}
        idle: dict[object, list[Any]] = defaultdict(list)
        for buffers, finished in zip(uses, last_uses(uses, ()), strict=True):
            for buffer in (buffer for buffer in buffers if buffer not in memory):
                spare = idle[buffer.form]
                memory[buffer] = spare.pop() if spare else self._zeros(buffer.size)
            for buffer in finished:
                idle[buffer.form].append(memory[buffer])
        return memory

    def _zeros(self, size: int) -> Any:
        self._claim(size, self.plan.numbers.dtype)
        return self._holding(np.zeros(size, self.plan.numbers.dtype), self._cl.mem_flags.READ_WRITE)

    def _holding(self, array: np.ndarray, access: int) -> Any:
        flags = access | self._cl.mem_flags.COPY_HOST_PTR
        return self._cl.Buffer(self._device.context, flags, hostbuf=array)

    def _claim(self, size: int, dtype: np.dtype) -> None:
        """Count an allocation against the device's limits.

        Many drivers allocate lazily, and would fail only in the middle of a run.
        """
        device, nbytes = self._device, size * dtype.itemsize
        largest = min(device.buffer_bytes, _MOST_ELEMENTS * dtype.itemsize)
        self._used_bytes += nbytes
        if nbytes > largest:
            raise device.out_of_memory(
                f"one tensor takes {nbytes:,} bytes, and may have {largest:,}"
            )
        if self._used_bytes > device.memory_bytes:
            raise device.out_of_memory(f"the network needs over its {device.memory_bytes:,} bytes")

    def _prepare(self, launch: Launch) -> _Ready:
        kernel, group = self._device.kernel(launch), self._device.group_of(launch)
        held = [self._on_device(argument, launch) for argument in launch.arguments.values()]
        for number, argument in enumerate(held):
            kernel.set_arg(number, argument)
        items = tuple(ceil_div(n, side) * side for n, side in zip(launch.items, group, strict=True))
        return _Ready(kernel, items, group, held)

    def _on_device(self, argument: Argument, launch: Launch) -> Any:
        cl, read_only = self._cl, self._cl.mem_flags.READ_ONLY
        match argument:
            case Reads(buffer) | Writes(buffer):
                return self._memory[buffer]
            case Image(buffer):
                form = read_only, self._device.image_format(launch.numbers), (buffer.size,)
                return cl.create_image(self._device.context, *form, buffer=self._memory[buffer])
            case Table(array):
                self._claim(array.size, array.dtype)
                return self._holding(array if array.size else np.zeros(1, array.dtype), read_only)
            case Local():
                return cl.LocalMemory(launch.local_bytes(argument))
        with np.errstate(over="ignore"):
            return np.float32(argument) if isinstance(argument, float) else np.int32(argument)


def _tensors_of(action: Action) -> tuple[str, ...]:
    if isinstance(action, Launch):
        return ()
    return (*action.inputs, action.name) if isinstance(action, Node) else (action.name,)


def _buffers_of(action: Action) -> list[Buffer]:
    if isinstance(action, Launch):
        return action.buffers
    return [] if isinstance(action, Node) else [action.place.buffer]
