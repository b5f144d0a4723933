"""Gives every value its type, works out what the shapes decide, and recognises operators."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

from cocolab.graph.calls import torch_calls
from cocolab.graph.dag import Dag, resolved, uncollected
from cocolab.graph.dataflow import AnyGraph
from cocolab.graph.inputs import refusal, symbols_of
from cocolab.graph.limits import refuse_huge_graph
from cocolab.graph.node import Body, Node, Ref, TensorType, fill, is_static, leaves_of, map_attrs
from cocolab.graph.printing import expression
from cocolab.graph.recognition.onnx_operators import recognise as recognise_onnx
from cocolab.graph.recognition.onnx_operators import without_idle_parts
from cocolab.graph.recognition.shape_arithmetic import KnownValues
from cocolab.graph.recognition.torch_operators import recognise as recognise_torch
from cocolab.graph.sizes import Dim, Size, Undecided, equal, substitute, unknown
from cocolab.graph.value import Value
from cocolab.support.torch_private import pytree

_ON_SIZES = {f"operator.{name}" for name in ("add", "sub", "mul", "floordiv", "mod", "neg")}
_COMPARISONS = {f"operator.{name}" for name in ("lt", "le", "gt", "ge")}


class BrokenGuard(Exception):
    """The trace took a branch that these sizes would not take."""


def with_sizes(tree: Any, symbols: Mapping[str, Dim]) -> Any:
    """Attributes or a shape, with what is known of the symbols put in."""
    return map_attrs(tree, lambda leaf: substitute(leaf, symbols) if type(leaf) is Size else leaf)


def bind(graph: AnyGraph, types: Sequence[TensorType | None]) -> AnyGraph:
    """Return the graph for inputs of these types, or refuse them with the reason."""
    try:
        bound = Binder(graph, symbols_of(graph.inputs, types)).bound(types)
    except BrokenGuard as broken:
        nodes = {node.name: node for node in graph.nodes}
        needed = expression(nodes[broken.args[0]].attrs["self"], nodes)
        raise refusal(types, f"it holds only where {needed}") from None
    except ZeroDivisionError:
        raise refusal(types, "it divides by a size that is zero") from None
    if graph.opset is not None:
        refuse_huge_graph(bound)
    return bound


class Binder(Generic[AnyGraph]):
    def __init__(self, graph: AnyGraph, symbols: Mapping[str, Dim]) -> None:
        self.graph: AnyGraph = graph
        self.symbols = symbols
        self.dag = Dag(
            [*graph.constants, *(i.name for i in graph.inputs), *(n.name for n in graph.nodes)]
        )
        self.knowledge = KnownValues()
        self.guards: list[Value] = []
        self.left_to_torch = _laid_out_by_torch(graph.nodes)
        self.position = 0
        self._result_types: dict[str, Any] = {}

    @uncollected()
    def bound(self, types: Sequence[TensorType | None]) -> AnyGraph:
        values = self.dag.leaves(self.graph, types)
        for node in self.graph.nodes:
            values[node.name] = self._bind(node, values, node.name)
        result = pytree.tree_map_only(
            Size, lambda s: substitute(s, self.symbols), self.graph.result
        )
        result = fill(result, lambda n: Ref(n) if isinstance(values[n], Value) else values[n])
        like = replace(self.graph, result=result)
        self.dag.finish([values[name] for name in like.output_names] + self.guards)
        return self.dag.graph(like)

    def _bind(self, node: Node, values: dict[str, Any], name: str) -> Any:
        """Bind a node to a `Value`, a number that the shapes decide, or a folded `If`'s list."""
        attrs = with_sizes(dict(node.attrs), self.symbols)
        if "." not in node.op:
            operands = [values[source] for source in node.inputs]
            try:
                value = Value.of(node.op, *operands, layer=node.layer, **attrs)
            except Undecided:  # an operand's shape depends on the data
                value = Value(node.op, operands, attrs, None)
        else:
            arguments = resolved(attrs, values)
            if node.op == "operator.getitem" and isinstance(arguments["args"][0], list):
                return operator.getitem(*arguments["args"])
            value = Value.call(node.op, arguments)
            value.name, value.layer = name, node.layer
            value = self._onnx(value) if node.op.startswith("onnx.") else self._torch(value, node)
        if not isinstance(value, Value):
            return value
        if self.graph.opset is not None:
            value = self.knowledge.folded(value)
        self.position += 1
        self.dag.adopt(value, name, node.layer, self.position)
        return value

    def _torch(self, call: Value, node: Node) -> Any:
        if call.op == torch_calls.GUARD:
            if call.operands:
                self.guards.append(call)
                return call
            if not call.attrs["self"]:
                raise BrokenGuard(node.name)
            return None
        if (number := _number(call)) is not None:
            return number

        def result_type() -> Any:
            types = [operand.type for operand in call.operands]
            if call.op == "operator.getitem" and isinstance(types[0], list | tuple):
                return types[0][call.attrs["args"][1]]
            if all(map(is_static, types)) and not leaves_of(call.attrs, Size):
                found = self._asking_torch(call, types)
                if found is not None or None in self.graph.input_types:
                    return found
            return pytree.tree_map_only(TensorType, self._hinted, self.graph.types.get(node.name))

        if node.name not in self.left_to_torch and (own := recognise_torch(call, result_type)):
            return own
        call.type = result_type()
        return call

    def _asking_torch(self, call: Value, types: list[Any]) -> Any:
        """Ask torch for a call's type, once. It is slow, and deep networks repeat their calls."""
        question = repr((call.op, call.attrs, types))
        if question not in self._result_types:
            self._result_types[question] = torch_calls.result_type(call.as_node(), types)
        return self._result_types[question]

    def _hinted(self, kind: TensorType) -> TensorType:
        return replace(kind, shape=with_sizes(kind.shape, self.symbols))

    def _onnx(self, call: Value) -> Any:
        from cocolab.graph.recognition.onnx_types import result_type  # `onnx` is slow to import

        if call.op == "onnx.If":
            return self._branch(call)
        if own := recognise_onnx(call, self.knowledge):
            return own
        call = without_idle_parts(call)
        call.type = result_type(call, self.knowledge)
        return call

    def _branch(self, call: Value) -> Any:
        condition = self.knowledge.numbers(call.argument("cond"))
        if condition is not None and not isinstance(condition[0], Size):
            results = self._inline(call, "then_branch" if condition[0] else "else_branch")
        else:
            with contextlib.suppress(Undecided, ValueError):  # a branch may not suit these shapes
                pairs = zip(
                    *(self._inline(call, f"{b}_branch") for b in ("then", "else")), strict=True
                )
                kinds = [_either(a, b, f"{call.name}.{n}") for n, (a, b) in enumerate(pairs)]
                call.type = kinds if call.attrs["outputs"] > 1 else kinds[0]
            return call
        return results if call.attrs["outputs"] > 1 else results[0]

    def _inline(self, call: Value, branch: str) -> list[Value]:
        body: Body = call.attrs[branch]
        values = dict(call.argument("captured"))
        for node in body.nodes:
            values[node.name] = self._bind(node, values, self.dag.new_name(node.name))
        return [values[name] for name in body.outputs]


def _either(a: Value, b: Value, name: str) -> TensorType:
    sides = enumerate(zip(a.shape, b.shape, strict=True))
    return TensorType(
        tuple(x if x == y else unknown(f"{name}.{n}") for n, (x, y) in sides), a.dtype
    )


def _number(call: Value) -> Any:
    """What a call gives, if it is a number that the shapes alone decide."""
    number = None
    with contextlib.suppress(Undecided):
        if call.op in torch_calls.PYTHON_FUNCTIONS and not call.operands:
            if call.op in _ON_SIZES | _COMPARISONS or not leaves_of(call.attrs, Size):
                number = torch_calls.run(call.as_node(), ())
            elif call.op == "operator.eq":
                number = equal(*call.attrs["args"])
        elif call.op == "aten.sym_size.int":
            number = call.operands[0].shape[call.attrs["dim"]]
        elif call.op == "aten.sym_numel.default":
            number = TensorType(call.operands[0].shape).size
    return None if isinstance(number, Size) and number.depends_on_data else number


def _laid_out_by_torch(nodes: Sequence[Node]) -> set[str]:
    """All that leads to an operator like `as_strided`, which counts on torch's strides."""
    names: set[str] = set()
    for node in reversed(nodes):
        if node.name in names or torch_calls.reads_memory(node.op):
            names.update(node.inputs)
    return names
