"""A network as a list of operators."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph import operators
from cocolab.graph.binding import Binder, BrokenGuard
from cocolab.graph.conditions import spelled
from cocolab.graph.inputs import Input, declared_types, refusal, symbols_of, with_symbols
from cocolab.graph.limits import refuse_huge_graph
from cocolab.graph.node import Node, Ref, TensorType, fill, is_static, refs_in
from cocolab.graph.pytorch.torch_calls import GUARD
from cocolab.graph.signature import Arguments, arguments_of, as_array, as_tensor, match
from cocolab.support.torch_private import pytree

if TYPE_CHECKING:
    from cocolab.graph.rewriting.engine import Rewrite

_KEPT_SHAPES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in the order of execution. Call it as you would the network.

    `signature` and `result` give the nesting of the arguments and of what is returned, with a
    `Ref` for each tensor. An imported graph holds only calls of torch or ONNX operators. `bind`
    gives it `types` and cocolab's own operators; it is static if no free dimension is left.
    """

    inputs: tuple[Input, ...]
    nodes: list[Node]
    constants: dict[str, Tensor]
    signature: Arguments
    result: Any
    types: dict[str, Any] = field(default_factory=dict)
    traced: "Graph | None" = None  # what it was bound from
    opset: int | None = None  # of the ONNX file that it came from
    outputs: tuple[Input, ...] = ()  # as that file declares them
    metadata: Mapping[str, str] = field(default_factory=dict)  # opaque, such as class names
    rewrites: "Sequence[Rewrite]" = ()
    _at_shapes: "dict[Any, Graph]" = field(default_factory=dict, init=False)

    @property
    def output_names(self) -> tuple[str, ...]:
        return refs_in(self.result)

    @property
    def guard_names(self) -> list[str]:
        return [node.name for node in self.nodes if node.op == GUARD]

    @property
    def input_types(self) -> list[Any]:
        return [self.types.get(source.name) for source in self.inputs]

    @property
    def general(self) -> "Graph":
        """The same network, for every shape of input that it can take."""
        return self.traced or self

    @property
    def flops(self) -> int:
        """2 x the multiply-adds of convolutions and matrix products. A free batch counts as 1."""
        graph = self if is_static(self.input_types) else self._for_one_sample()
        return sum(operators.node_flops(graph, node) for node in graph.nodes)

    def readers(self) -> dict[str, list[Node]]:
        """The nodes that read each value. A node that reads it twice is listed twice."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    def bind(self, types: Sequence[TensorType | None] | None = None) -> "Graph":
        """The graph for inputs of these types, or else of the types that it declares."""
        general = self.general
        types = declared_types(general.inputs) if types is None else types
        try:
            bound = Binder(general, symbols_of(general.inputs, types)).bound(types)
        except BrokenGuard as broken:
            nodes = {node.name: node for node in general.nodes}
            needed = spelled(nodes[broken.args[0]].attrs["self"], nodes)
            raise refusal(types, f"it holds only where {needed}") from None
        except ZeroDivisionError:
            raise refusal(types, "it divides by a size that is zero") from None
        if general.opset is not None:
            refuse_huge_graph(bound)
        return replace(bound, traced=general)

    def narrowed(self, inputs: tuple[Input, ...]) -> "Graph":
        """Bound to these inputs for good: it takes no shape that they do not admit."""
        return replace(self.bind(declared_types(inputs)), inputs=inputs, traced=None)

    def fixed_at(self, types: Sequence[TensorType]) -> "Graph":
        """Narrowed to inputs of just these types."""
        sizes = symbols_of(self.inputs, types)
        return self.narrowed(tuple(with_symbols(source, sizes) for source in self.inputs))

    def bind_to(self, example: Any) -> "Graph":
        return self.bind(self.types_in(example))

    def types_in(self, example: Any) -> list[TensorType]:
        given = match(self.signature, arguments_of(example))
        return [TensorType.of(given[source.name]) for source in self.inputs]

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
        """Run it through the operators' references. Arrays give arrays, and tensors tensors."""
        given = match(self.signature, (args, kwargs))
        inputs = {source.name: as_tensor(given[source.name]) for source in self.inputs}
        graph = self._at(list(map(TensorType.of, inputs.values())))
        values = graph.constants | inputs
        last_reader = {name: node for node in graph.nodes for name in node.inputs}
        last_reader |= dict.fromkeys(graph.output_names)  # type: ignore[arg-type]
        for node in graph.nodes:
            operands = [values[name] for name in node.inputs]
            values[node.name] = operators.run_checked(node, operands, graph.types[node.name])
            for name in {name for name in node.inputs if last_reader[name] is node}:
                del values[name]
        as_arrays = given and all(isinstance(value, np.ndarray) for value in given.values())

        def in_fresh_memory(tensor: Tensor) -> Tensor | np.ndarray:
            copy = tensor.clone(memory_format=torch.contiguous_format)
            return as_array(copy) if as_arrays else copy

        return pytree.tree_map_only(Tensor, in_fresh_memory, fill(graph.result, values.__getitem__))

    def to_module(self) -> nn.Module:
        """A torch module with a copy of the weights, which can be pruned and trained."""
        from cocolab.graph.to_module import as_module

        return as_module(self)

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file, with the source's names and free dimensions."""
        from cocolab.graph.onnx.export import export

        export(self, path)

    def _repr_svg_(self) -> str:
        from cocolab.graph.drawing.svg import svg_of

        return svg_of(self)

    def __repr__(self) -> str:
        inputs = ", ".join(str(self.types.get(source.name) or source) for source in self.inputs)
        return f"<Graph of {len(self.nodes)} nodes: {inputs}>"

    def _at(self, types: list[TensorType]) -> "Graph":
        if self.input_types == types and all(node.name in self.types for node in self.nodes):
            return self
        graph = self._at_shapes.get(tuple(types)) or self.bind(types)
        if len(self._at_shapes) >= _KEPT_SHAPES:
            self._at_shapes.clear()
        self._at_shapes[tuple(types)] = graph
        return graph

    def _for_one_sample(self) -> "Graph":
        types = []
        for source, kind in zip(self.inputs, declared_types(self.inputs), strict=True):
            if kind is None or not TensorType(kind.shape[1:]).is_static:
                raise InputError(
                    f"The FLOPs depend on the shape of {source.name.lstrip('%')!r}, {source}. "
                    "Give an example or its shape."
                )
            types.append(replace(kind, shape=tuple(s if type(s) is int else 1 for s in kind.shape)))
        return self._at(types)
