"""A graph whose weights live in a module, and how to run it there."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph.calls.torch_calls import GUARD
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import symbols_of
from cocolab.graph.node import Node, Ref, TensorType, leaves_of
from cocolab.graph.operators import RUN_ERRORS, run_node
from cocolab.graph.sizes import Size
from cocolab.graph.to_module.batching import lifted
from cocolab.graph.to_module.blueprint import Call, reading
from cocolab.graph.to_module.formulas import evaluated
from cocolab.graph.to_module.named_inputs import signature_of
from cocolab.support.torch_private import pytree


@dataclass(frozen=True)
class Step:
    node: Node
    inputs: tuple[str, ...]
    spent: tuple[str, ...]  # values that no later step reads
    has_formulas: bool


class Program:
    """The steps that a `GraphModule` runs. It never changes, so the module's copies share it."""

    def __init__(
        self, graph: Graph, lists: dict[str, Tensor], calls: dict[str, tuple[str, Call]], build: Any
    ) -> None:
        """All constants but the `lists` are the module's, and have its keys for names."""
        self.keys = [name for name in graph.constants if name not in lists]
        self.graph = replace(graph, constants=lists)
        self.batched = replace(lifted(graph) or graph, constants=lists)  # for any batch, if it can
        self.calls = calls  # for some nodes, the path of the layer that stands in, and how
        self.build = build  # of the module, when it was made
        self.signature = signature_of(graph.signature)
        self.steps = list(self._steps_backwards())[::-1]

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def _steps_backwards(self) -> Iterator[Step]:
        needed = set(self.batched.output_names)
        for node in reversed(self.batched.nodes):
            if node.name in needed or node.op == GUARD:
                node = self._with_lists_written_out(node)
                inputs = self.calls[node.name][1].inputs if node.name in self.calls else node.inputs
                spent = tuple(set(inputs) - needed)
                yield Step(node, inputs, spent, bool(leaves_of(dict(node.attrs), Size)))
                needed.update(inputs)

    def _with_lists_written_out(self, node: Node) -> Node:
        lists = self.graph.constants
        written = {
            argument: lists[ref.name].flatten().tolist()
            for argument, ref in node.attrs.items()
            if isinstance(ref, Ref) and ref.name in lists
        }
        return reading(node, **written) if written else node

    def run(self, module: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
        values, symbols = dict(inputs), self._symbols(inputs)

        def read(name: str) -> Any:
            return values[name] if name in values else attrgetter(name)(module)

        for step in self.steps:
            node = step.node
            if step.has_formulas:
                node = replace(node, attrs=evaluated(dict(node.attrs), symbols))
            try:
                values[node.name] = self._result(module, node, list(map(read, step.inputs)))
            except (InputError, torch.OutOfMemoryError):
                raise
            except RUN_ERRORS as error:
                raise InputError(f"Layer {node.label!r} ({node.op}) cannot run: {error}") from error
            for name in step.spent:
                values.pop(name, None)

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, Ref):
                return evaluated(leaf, symbols)
            is_computed = leaf.name in values and leaf.name not in inputs
            return read(leaf.name) if is_computed else read(leaf.name).clone()

        return pytree.tree_map(result, self.batched.result)

    def _result(self, module: nn.Module, node: Node, operands: list[Any]) -> Any:
        if node.name not in self.calls:
            return run_node(node, operands)
        path, call = self.calls[node.name]
        return call.how(attrgetter(path)(module), node, *operands)

    def _symbols(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """Find the size of each free dimension.

        Any float will do for another, since the module may have been converted.
        """
        types = []
        for source in self.batched.inputs:
            given = inputs[source.name]
            floats = given.is_floating_point() and source.dtype.is_floating_point
            types.append(TensorType(tuple(given.shape), source.dtype if floats else given.dtype))
        return symbols_of(self.batched.inputs, types)
