"""What one call of an exported network does: the plan's actions, in terms that C can follow."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cocolab.compiler.backend import Build
from cocolab.compiler.export.signature import Port
from cocolab.runtime.memory import aligned
from cocolab.runtime.plan import Transfer


class Place(NamedTuple):
    space: str  # the arena, the weights, or one of the caller's tensors
    offset: int = 0


class Action(NamedTuple):
    """One row of the table of actions in `templates/plan.c`."""

    verb: str
    first: int
    size: int
    source: Place = Place("ARENA")
    result: Place = Place("ARENA")
    element: str = "FLOAT32"
    guard: tuple[int, int, int, int] = (0, 0, 0, 0)


class CallSequence:
    """The actions of one call, and the weights that they read.

    Constants that Python would copy in from tensors are added to the end of the weights.
    """

    def __init__(self, build: Build, inputs: list[Port], outputs: list[Port]) -> None:
        self._plan, self._graph, self._guards = build.plan, build.graph, build.guards
        self._inputs = {port.value: Place(f"INPUT + {n}") for n, port in enumerate(inputs)}
        self._outputs = {Place(f"OUTPUT + {n}"): port for n, port in enumerate(outputs)}
        self.weights = bytearray(build.plan.constants.data)
        self.actions = list(self._actions())

    def _actions(self) -> Iterator[Action]:
        for action in self._plan.actions:
            if isinstance(action, range):
                yield Action("WALK", action.start, len(action))
                continue
            assert isinstance(action, Transfer), "a network that needs torch was refused"
            arena = Place("ARENA", self._plan.offsets[action.buffer])
            if action.inward:
                yield self._put(action, arena)
                continue
            for place, port in self._outputs.items():  # a result may be returned twice
                if port.value == action.name:
                    yield Action("TAKE", 0, port.type.size, arena, place, _element(action.dtype))
        for place, port in self._outputs.items():
            if port.value in self._inputs:
                yield Action("COPY", 0, port.type.nbytes, self._inputs[port.value], place)
            elif port.value in self._graph.constants:
                kept = self._kept(raw_bytes(self._graph.constants[port.value]))
                yield Action("COPY", 0, port.type.nbytes, kept, place)

    def _put(self, transfer: Transfer, arena: Place) -> Action:
        if transfer.name not in self._inputs:
            floats = raw_bytes(self._graph.constants[transfer.name].float())
            return Action("COPY", 0, len(floats), self._kept(floats), arena)
        size, source = self._graph.types[transfer.name].size, self._inputs[transfer.name]
        action = Action("PUT", 0, size, source, arena, _element(transfer.dtype))
        if (guard := self._guards.get(transfer.name)) is None:
            return action
        bounds = self._kept(guard.bounds.tobytes()).offset
        return action._replace(guard=(bounds, len(guard.low), guard.run, guard.plane))

    def _kept(self, contents: bytes) -> Place:
        place = Place("WEIGHTS", len(self.weights))
        self.weights += contents.ljust(aligned(len(contents)), b"\0")
        return place


def _element(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").upper()


def raw_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy(force=True).tobytes()
