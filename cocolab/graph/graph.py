"""A network as a list of operators, and how it comes to know its shapes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from cocolab.errors import InputError
from cocolab.graph import operators, torch_calls
from cocolab.graph.node import Node, Ref, TensorType, fill, refs_in
from cocolab.graph.recognise import recognise
from cocolab.graph.signature import Arguments, arguments_of, as_tensor, match

GUARD = "aten._assert_scalar.default"


@dataclass(frozen=True)
class Free:
    """A dimension that may be of any size from `least` to `most`. Equal symbols must agree."""

    symbol: str
    least: int = 0
    most: int | None = None

    def admits(self, size: int) -> bool:
        return size >= self.least and (self.most is None or size <= self.most)


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | Free, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        sides = ", ".join("*" if isinstance(side, Free) else str(side) for side in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')}[{sides}]"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order of execution.

    `signature` and `result` give the nesting of the arguments and of what is returned, with a
    `Ref` for each tensor. A traced graph may have free dimensions, and holds only calls into
    torch. `bind` makes a static one from it, which has `types` and cocolab's own operators.
    """

    inputs: tuple[Input, ...]
    nodes: list[Node]
    constants: dict[str, Tensor]
    signature: Arguments
    result: Any
    types: dict[str, Any] = field(default_factory=dict)
    traced: "Graph | None" = None
    opset: int | None = None  # of the ONNX file that it came from
    outputs: tuple[Input, ...] = ()  # as that file declares them

    @property
    def output_names(self) -> tuple[str, ...]:
        return refs_in(self.result)

    @property
    def flops(self) -> int:
        return sum(operators.node_flops(self, node) for node in self.nodes)

    def readers(self) -> dict[str, list[Node]]:
        """The nodes that read each value. A node that reads it twice is listed twice."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    def bind(self, types: Sequence[TensorType]) -> "Graph":
        """The static graph for inputs of these types."""
        traced = self.traced or self
        traced._check_inputs(types)
        known: dict[str, Any] = {name: TensorType.of(t) for name, t in traced.constants.items()}
        known |= {source.name: given for source, given in zip(traced.inputs, types, strict=True)}
        sizes: dict[str, Any] = {}

        def size_or_ref(name: str) -> Any:
            return sizes.get(name, Ref(name))

        nodes, left_to_torch = [], traced._laid_out_by_torch()
        for node in traced.nodes:
            if any(name in sizes for name in node.inputs):
                node = Node.call(node.name, node.op, fill(node.attrs, size_or_ref), node.layer)
            if node.op == GUARD and not node.inputs:
                if not node.attrs["self"]:
                    raise traced._refusal(types, "the network depends on that size")
            elif (size := _size(node, known)) is not None:
                sizes[node.name] = size
            else:
                node = node if node.name in left_to_torch else recognise(node, known)
                rules = operators if node.op in operators.OPERATORS else torch_calls
                known[node.name] = rules.result_type(node, [known[name] for name in node.inputs])
                nodes.append(node)
        result = fill(traced.result, size_or_ref)
        return replace(traced, nodes=nodes, result=result, types=known, traced=traced)

    def bind_to(self, example: Any) -> "Graph":
        given = match(self.signature, arguments_of(example))
        return self.bind([TensorType.of(given[source.name]) for source in self.inputs])

    def rebuilt(
        self,
        nodes: Iterable[Node],
        constants: Mapping[str, Tensor] | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> "Graph":
        """A pass's result: these nodes and further constants, less whatever nothing reads."""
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run a static graph through the operators' references."""
        given = match(self.signature, (args, kwargs))
        values = self.constants | {name: as_tensor(value) for name, value in given.items()}
        with torch.no_grad():
            for node in self.nodes:
                values[node.name] = operators.run_node(node, [values[n] for n in node.inputs])
        return pytree.tree_map_only(Tensor, torch.clone, fill(self.result, values.__getitem__))

    def _laid_out_by_torch(self) -> set[str]:
        """All that leads to an operator like `as_strided`, which counts on torch's strides."""
        names: set[str] = set()
        for node in reversed(self.nodes):
            if node.name in names or torch_calls.reads_memory(node.op):
                names.update(node.inputs)
        return names

    def _check_inputs(self, types: Sequence[TensorType]) -> None:
        bound: dict[str, int] = {}

        def fits(side: int | Free, size: int) -> bool:
            if isinstance(side, Free):
                return side.admits(size) and bound.setdefault(side.symbol, size) == size
            return side == size

        for source, given in zip(self.inputs, types, strict=True):
            if given.dtype != source.dtype:
                raise self._refusal(types, "convert the input's type")
            if len(given.shape) != len(source.shape):
                raise self._refusal(types, "the number of dimensions differs")
            if not all(map(fits, source.shape, given.shape)):
                raise self._refusal(types, "compile it for that shape")

    def _refusal(self, types: Sequence[TensorType], remedy: str) -> InputError:
        wanted = ", ".join(f"{source.name.lstrip('%')}: {source}" for source in self.inputs)
        return InputError(
            f"The network takes {wanted}, not {', '.join(map(str, types))}: {remedy}."
        )


def _size(node: Node, types: Mapping[str, Any]) -> Any:
    """The number that the node gives, if the shapes alone decide it."""
    if node.op in torch_calls.PYTHON_FUNCTIONS and not node.inputs:
        return torch_calls.run(node, ())
    source = types.get(node.inputs[0]) if node.inputs else None
    if node.op == "aten.sym_size.int" and source is not None:
        return source.shape[node.attrs["dim"]]
    if node.op == "aten.sym_numel.default" and source is not None:
        return source.size
    return None
