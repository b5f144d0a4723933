"""Runs a plan on this machine."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from cocolab.errors import InputError
from cocolab.graph import Node
from cocolab.graph.node import Shape
from cocolab.graph.operators import run_checked
from cocolab.kernels.integers import INTEGERS_BELOW, Alarm
from cocolab.kernels.jit.machine_code import routine_for
from cocolab.runtime.guard import Guard, NotCarried, OutOfRange
from cocolab.runtime.memory import aligned_zeros
from cocolab.runtime.own_kernel import Own
from cocolab.runtime.plan import Action, Plan, Transfer
from cocolab.runtime.system import give_way_address
from cocolab.runtime.team import team
from cocolab.runtime.walker import COUNTER_BYTES, compiled_walk

Used = TypeVar("Used", bound=Hashable)

_SILENCE = bytes(4 * len(Alarm))


class Workspace:
    """The memory that one call writes to: the arena, then each thread's scratch."""

    def __init__(self, plan: Plan, threads: int) -> None:
        self.memory = aligned_zeros(plan.arena_bytes + threads * plan.scratch_bytes)
        self.arena = self.memory.ctypes.data
        self.alarms = self.memory[: 4 * len(Alarm)].data
        self.views = {
            action: self._view(plan.offsets[action.buffer], action.shape)
            for action in plan.actions
            if isinstance(action, Transfer)
        }

    def _view(self, start: int, shape: tuple[int, ...]) -> np.ndarray:
        return self.memory[start : start + 4 * math.prod(shape)].view(np.float32).reshape(shape)


class Executor:
    """A plan with its machine code. Any number of threads may call `run` at once.

    `run` raises `NotCarried` for a value that does not pass the guard of its name, when a kernel
    sounds an alarm, and with `refuses_nan` for a result of the kernels that holds NaN.
    """

    def __init__(
        self,
        plan: Plan,
        threads: int,
        results: Collection[str],
        guards: Mapping[str, Guard] | None = None,
        *,
        refuses_nan: bool = False,
    ) -> None:
        self.plan, self.threads, self._guards = plan, threads, guards or {}
        self._refuses_nan = refuses_nan
        copied = {a.name for a in plan.actions if isinstance(a, Transfer) and a.inward}
        self._read_by_torch_alone = self._guards.keys() - copied
        self._routines = [
            k.routine if isinstance(k, Own) else routine_for(k, plan.target, plan.allocator)
            for k in plan.kernels
        ]
        in_order = enumerate(plan.kernels[number] for number in plan.steps[:, 0].tolist())
        self._own = {step: kernel for step, kernel in in_order if isinstance(kernel, Own)}
        self._addresses = np.array([routine.address for routine in self._routines], np.int64)
        self._tables = [
            array.ctypes.data for array in (plan.steps, self._addresses, plan.constants)
        ]
        self._walk = compiled_walk().ctypes
        self._idle: list[Workspace] = []
        self._finished_with = last_uses(list(map(_tensors_of, plan.actions)), results)

    def run(
        self,
        values: dict[str, Any],
        moments: list[float] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> dict[str, Any]:
        """From the inputs and torch's constants by name, to the results by name.

        `moments` receives the time by `clock` at which each action ended.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.plan, self.threads)
        workspace.alarms[:] = _SILENCE
        try:
            self._run(workspace, values, moments, clock)
        except NotCarried:
            self._idle.append(workspace)
            raise
        self._idle.append(workspace)
        return values

    def _run(
        self,
        workspace: Workspace,
        values: dict[str, Any],
        moments: list[float] | None,
        clock: Callable[[], float],
    ) -> None:
        for name in self._read_by_torch_alone:
            array = values[name].numpy(force=True)
            self._copy_in(name, array, np.empty(array.shape, np.float32))
        for action, finished in zip(self.plan.actions, self._finished_with, strict=True):
            if isinstance(action, range):
                self.walk(action, workspace)
                if workspace.alarms != _SILENCE:
                    raise OutOfRange("an integer of 2**24 or more, or an index outside its axis")
            elif isinstance(action, Node):
                values[action.name] = run_checked(action, [values[name] for name in action.inputs])
            elif action.by_address:
                workspace.views[action].view(np.int64)[0] = values[action.name].data_ptr()
            elif action.inward:
                array = checked_array(action.name, action.shape, values[action.name])
                self._copy_in(action.name, array, workspace.views[action])
            else:
                values[action.name] = self._copy_out(action, workspace.views[action])
            for name in finished:
                del values[name]
            if moments is not None:
                moments.append(clock())

    def _copy_in(self, name: str, array: np.ndarray, to: np.ndarray) -> None:
        if (guard := self._guards.get(name)) is None:
            np.copyto(to, array)  # torch's copy would wake torch's threads
        elif not guard.copy(array, to):
            raise NotCarried(f"a value in {name.lstrip('%')!r}")
        if array.dtype.kind == "i" and max(-to.min(), to.max()) >= INTEGERS_BELOW:
            raise OutOfRange(f"an integer of 2**24 or more in {name.lstrip('%')!r}")

    def _copy_out(self, transfer: Transfer, floats: np.ndarray) -> torch.Tensor:
        if transfer.dtype != torch.float32:
            result = torch.empty(transfer.shape, dtype=transfer.dtype, device="cpu")
            np.copyto(result.numpy(), floats, casting="unsafe")
            return result
        array = floats.copy()
        if self._refuses_nan and np.isnan(array.min(initial=0)):
            raise NotCarried(f"the NaN in {transfer.name.lstrip('%')!r}")
        return torch.from_numpy(array)

    def walk(self, steps: range, workspace: Workspace) -> None:
        # New counters for each call, so that a helper who comes late finds its own call finished.
        counters = np.zeros(len(steps) * COUNTER_BYTES, np.uint8)
        table, kernels, constants = self._tables
        first_step = table + steps.start * self.plan.steps.strides[0]
        shared = first_step, len(steps), kernels, constants, workspace.arena

        def work(seat: int, bell: int, until: int) -> None:
            scratch = workspace.arena + self.plan.arena_bytes + seat * self.plan.scratch_bytes
            own = scratch, seat, self.threads
            self._walk(*shared, *own, counters.ctypes.data, give_way_address(), bell, until)

        team.run(work, self.threads)
        if self._own:
            endings = [k.ending(workspace.arena) for n, k in self._own.items() if n in steps]
            if failure := next(filter(None, endings), None):
                raise failure


def checked_array(name: str, shape: Shape, tensor: torch.Tensor) -> np.ndarray:
    if tensor.shape != shape:  # a copy would broadcast it, and say nothing
        raise InputError(
            f"{name.lstrip('%')!r} has the shape {list(tensor.shape)}, but by its "
            f"operator's rule it should have {list(shape)}."
        )
    return tensor.numpy(force=True)


def last_uses(uses: Sequence[Iterable[Used]], kept: Collection[Used]) -> list[list[Used]]:
    """For each moment, those of its values that nothing uses after it."""
    last = {thing: moment for moment, things in enumerate(uses) for thing in things}
    finished: list[list[Used]] = [[] for _ in uses]
    for thing, moment in last.items():
        if thing not in kept:
            finished[moment].append(thing)
    return finished


def _tensors_of(action: Action) -> tuple[str, ...]:
    if isinstance(action, range):
        return ()
    return (*action.inputs, action.name) if isinstance(action, Node) else (action.name,)
