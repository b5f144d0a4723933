"""An ONNX model as a `Graph`, node for node.

Inputs and results are called "%" + their ONNX name. Initialisers and `Constant` nodes, those of
bodies too, become the graph's constants.
"""

import graphlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto
from torch import Tensor

from cocolab.errors import FormatError, InputError
from cocolab.graph.calls.onnx_calls import PREFIX, REFERENCES
from cocolab.graph.calls.onnx_protos import GETITEM
from cocolab.graph.calls.onnx_schemas import Schema, plain, schema_of
from cocolab.graph.calls.references.registry import unsupported
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import declared_types
from cocolab.graph.limits import refuse_huge_tensor
from cocolab.graph.node import Body, Node, Ref
from cocolab.graph.onnx import survey
from cocolab.graph.onnx.declarations import declaration_of, interface_of
from cocolab.graph.onnx.loading import load_model, load_tensor

_TENSORS = (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)


def read_onnx(source: str | os.PathLike[str] | ModelProto) -> Graph:
    """The unbound graph of an ONNX file or model."""
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise InputError(f"Give an ONNX file's path or a ModelProto, not {type(source).__name__}.")
    path = None if isinstance(source, ModelProto) else Path(source)
    model = source if isinstance(source, ModelProto) else load_model(Path(source))
    model = survey.inlined(model)
    survey.check_operators(model)
    reader, scope = _Reader(path, survey.opset_of(model)), _Scope()
    body = reader.body(model.graph, scope)
    fed = (value for value in model.graph.input if scope.is_fed(value.name))
    inputs, outputs = interface_of(model, fed)
    for given, kind in zip(inputs, declared_types(inputs), strict=True):
        refuse_huge_tensor(given.name, kind)
    results = tuple(map(Ref, body.outputs))
    return Graph(
        inputs,
        list(body.nodes),
        reader.constants,
        signature=(tuple(Ref(source.name) for source in inputs), {}),
        result=results if len(results) > 1 else results[0],
        opset=reader.opset,
        outputs=outputs,
        metadata={entry.key: entry.value for entry in model.metadata_props},
    )


@dataclass
class _Scope:
    """The values of one ONNX graph, which also sees those of the graphs around it."""

    outer: "_Scope | None" = None
    names: dict[str, str] = field(default_factory=dict)  # ours, by ONNX's
    captured: dict[str, Ref] = field(default_factory=dict)

    def define(self, name: str, ours: str) -> str:
        if name in self.names:
            raise FormatError(f"The value {name!r} is defined twice.")
        self.names[name] = ours
        return ours

    def is_fed(self, name: str) -> bool:
        """Whether an input has no initialiser, which would make it a constant."""
        return self.names[name].startswith("%")

    def has(self, name: str) -> bool:
        return name in self.names or (self.outer is not None and self.outer.has(name))

    def find(self, name: str) -> Ref:
        if name not in self.names:
            if self.outer is None:
                raise FormatError(f"The value {name!r} is used, but never defined.")
            ref = self.outer.find(name)
            return self.captured.setdefault(ref.name, ref)
        ref, scope = Ref(self.names[name]), self
        # A body's own constants move out of it, so it and the bodies around it capture them.
        while scope.outer is not None and not ref.name.startswith("%"):
            scope.captured[ref.name], scope = ref, scope.outer
        return ref


@dataclass
class _Reader:
    path: Path | None
    opset: int
    constants: dict[str, Tensor] = field(default_factory=dict)

    def body(self, graph: GraphProto, scope: _Scope) -> Body:
        # Every name is defined before any node is read, as the file may list them in any order.
        for dense in graph.initializer:
            self._constant(dense.name, load_tensor(dense, self.path), scope)
        for sparse in graph.sparse_initializer:
            self._constant(sparse.values.name, load_tensor(sparse, self.path), scope)
        initialised = set(scope.names)
        fed = [value.name for value in graph.input if value.name not in initialised]
        inputs = tuple(scope.define(name, f"%{name}") for name in fed)
        calls = []
        for proto in graph.node:
            if proto.op_type == "Constant":
                tensor = self._value_of_constant(proto)
                self._constant(proto.output[0], tensor, scope)
            else:
                calls.append(proto)
                for name in filter(None, proto.output):
                    scope.define(name, f"%{name}")
        nodes = [node for proto in calls for node in self._nodes(proto, scope)]
        outputs = tuple(scope.find(value.name).name for value in graph.output)
        return Body(inputs, _in_order(nodes), outputs)

    def _constant(self, name: str, tensor: Tensor, scope: _Scope) -> None:
        ours = re.sub("^%", "_%", str(name))  # protobuf gives bytes for a name that is not UTF-8
        while ours in self.constants:
            ours = f"{ours}.{len(self.constants)}"
        self.constants[scope.define(name, ours)] = tensor

    def _value_of_constant(self, proto: NodeProto) -> Tensor:
        if len(proto.attribute) != 1 or len(proto.output) != 1:
            raise FormatError(f"{_title(proto)} must have one value and one output.")
        attribute = proto.attribute[0]
        if attribute.type in _TENSORS:
            return load_tensor(plain(attribute), self.path)
        if attribute.type in (AttributeProto.INT, AttributeProto.INTS):
            return torch.tensor(plain(attribute), dtype=torch.int64)
        if attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            return torch.tensor(plain(attribute), dtype=torch.float32)
        raise unsupported("Constant", attribute.name)

    def _nodes(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        """The call, and a node that picks each of its outputs if there are several."""
        schema = schema_of(proto.op_type, self.opset)
        if schema is None:
            raise FormatError(f"{_title(proto)} does not exist in opset {self.opset}.")
        outputs = list(proto.output)
        _check_count(proto, "outputs", len(outputs), schema.output_counts)
        while outputs and not outputs[-1]:
            outputs.pop()
        if not outputs:
            return []
        attrs = _inputs(proto, schema, scope)
        refs = [ref for x in attrs.values() for ref in (x if isinstance(x, list) else [x]) if ref]
        attrs |= self._attributes(proto, schema, scope)
        attrs |= {"opset": self.opset, "outputs": len(outputs)}
        for name in schema.required:
            if attrs[name] is None:
                raise FormatError(f"{_title(proto)} lacks {name!r}, which it requires.")

        op, layer = PREFIX + proto.op_type, str(proto.name)
        inputs = tuple(ref.name for ref in (*refs, *attrs.get("captured", {}).values()))
        if len(outputs) == 1:
            return [Node(f"%{outputs[0]}", op, inputs, attrs, layer)]
        name = f"{next(filter(None, outputs))}#"
        while scope.has(name):
            name += "#"
        whole = Ref(scope.define(name, f"%{name}"))
        return [Node(whole.name, op, inputs, attrs, layer)] + [
            Node(f"%{output}", GETITEM, (whole.name,), {"args": [whole, index]})
            for index, output in enumerate(outputs)
            if output
        ]

    def _attributes(self, proto: NodeProto, schema: Schema, scope: _Scope) -> dict[str, Any]:
        attrs, reference = dict(schema.defaults), REFERENCES[proto.op_type]
        captured: dict[str, Ref] = {}
        declared = {}
        for attribute in proto.attribute:
            name, value = attribute.name, plain(attribute)
            if schema.kinds.get(name) != attribute.type:
                raise FormatError(
                    f"{_title(proto)} has an attribute {name!r} that opset {self.opset} does not "
                    "define, or of another type."
                )
            if not reference.knows(name) and value != schema.defaults[name]:
                raise unsupported(proto.op_type, f"the attribute {name}")
            reference.check(name, value)
            if attribute.type in _TENSORS:
                value = load_tensor(value, self.path)
            elif attribute.type == AttributeProto.GRAPH:
                inner = _Scope(scope, captured=captured)
                graph, value = value, self.body(value, inner)
                fed = (given for given in graph.input if inner.is_fed(given.name))
                declared[name] = (
                    tuple(map(declaration_of, fed)),
                    tuple(map(declaration_of, graph.output)),
                )
            attrs[name] = value
        return attrs | {"captured": captured, "declared": declared} if declared else attrs


def _inputs(proto: NodeProto, schema: Schema, scope: _Scope) -> dict[str, Any]:
    refs: list[Any] = [scope.find(name) if name else None for name in proto.input]
    _check_count(proto, "inputs", len(refs), schema.input_counts)
    if schema.variadic:
        last = len(schema.inputs) - 1
        if None in refs[last:]:
            raise FormatError(f"{_title(proto)} has an input without a name.")
        refs = [*refs[:last], *[None] * (last - len(refs)), refs[last:]]
    inputs = dict.fromkeys(schema.inputs) | dict(zip(schema.inputs, refs, strict=False))
    for name, ref in inputs.items():
        if ref is not None and not REFERENCES[proto.op_type].knows(name):
            raise unsupported(proto.op_type, f"the input {name}")
    return inputs


def _check_count(proto: NodeProto, what: str, count: int, allowed: range) -> None:
    if count not in allowed:
        limit = f"at least {allowed[0]}" if count < allowed[0] else f"at most {allowed[-1]}"
        raise FormatError(f"{_title(proto)} has {count} {what}, but takes {limit}.")


def _title(proto: NodeProto) -> str:
    return f"The {proto.op_type} node {proto.name or next(iter(proto.output), '')!r}"


def _in_order(nodes: list[Node]) -> tuple[Node, ...]:
    """Sort the nodes, unless each already comes after what it reads."""
    places = {node.name: place for place, node in enumerate(nodes)}
    if all(places.get(name, -1) < places[node.name] for node in nodes for name in node.inputs):
        return tuple(nodes)
    try:
        order = list(graphlib.TopologicalSorter({n.name: n.inputs for n in nodes}).static_order())
    except graphlib.CycleError as error:
        raise FormatError(f"The graph has a cycle through {error.args[1][0][1:]!r}.") from None
    return tuple(nodes[places[name]] for name in order if name in places)
