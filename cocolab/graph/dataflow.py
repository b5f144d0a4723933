"""The record of a network: its nodes in order, its constants, and the type of each value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from torch import Tensor

from cocolab.graph.calls.torch_calls import GUARD
from cocolab.graph.inputs import Input
from cocolab.graph.node import Node, Ref, TensorType, fill, refs_in
from cocolab.graph.signature import Arguments


@dataclass(frozen=True, eq=False, repr=False)
class Dataflow:
    """What a `Graph` holds. Binding, running and printing need no more, and `Graph` calls them.

    `signature` and `result` give the nesting of the arguments and of what is returned, with a
    `Ref` for each tensor.
    """

    inputs: tuple[Input, ...]
    nodes: list[Node]  # in the order of execution
    constants: dict[str, Tensor]
    signature: Arguments
    result: Any
    types: dict[str, Any] = field(default_factory=dict)
    opset: int | None = None  # of the ONNX file that it came from
    outputs: tuple[Input, ...] = ()  # as that file declares them
    metadata: Mapping[str, str] = field(default_factory=dict)  # opaque, such as class names

    @property
    def output_names(self) -> tuple[str, ...]:
        return refs_in(self.result)

    @property
    def guard_names(self) -> list[str]:
        return [node.name for node in self.nodes if node.op == GUARD]

    @property
    def input_types(self) -> list[Any]:
        return [self.types.get(source.name) for source in self.inputs]

    def readers(self) -> dict[str, list[Node]]:
        """List the nodes that read each value. A node that reads it twice is listed twice."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    def rebuilt(
        self,
        nodes: Iterable[Node],
        constants: Mapping[str, Tensor] | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> Self:
        """Return a copy with these nodes and further constants, less whatever nothing reads."""
        renamed, added = renamed or {}, constants or {}
        result = fill(self.result, lambda name: Ref(renamed.get(name, name)))
        needed, kept = set(refs_in(result)), []
        for node in reversed([node.reading(renamed) for node in nodes]):
            if node.name in needed or node.op == GUARD:
                needed.update(node.inputs)
                kept.append(node)
        tensors = {name: t for name, t in {**self.constants, **added}.items() if name in needed}
        types = self.types | {name: TensorType.of(tensor) for name, tensor in added.items()}
        return replace(self, nodes=kept[::-1], constants=tensors, result=result, types=types)


AnyGraph = TypeVar("AnyGraph", bound=Dataflow)  # for a function that returns the class it is given
