"""Tensors and nodes as ONNX's protocol buffers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from cocolab.errors import FormatError, InputError
from cocolab.graph.calls.onnx_calls import PREFIX
from cocolab.graph.calls.onnx_schemas import schema_of
from cocolab.graph.calls.references.dtypes import DTYPES, dtype_of
from cocolab.graph.node import Body, Node

GETITEM = "operator.getitem"
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def tensor_proto(name: str, tensor: Tensor) -> TensorProto:
    if tensor.dtype not in NUMBERS:
        raise InputError(f"{name!r} is of {tensor.dtype}, which cannot be written to an ONNX file.")
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    raw = flat.view(torch.uint8).numpy().tobytes()
    return TensorProto(name=name, data_type=NUMBERS[tensor.dtype], dims=tensor.shape, raw_data=raw)


def tensor_of(proto: TensorProto, external: bytearray | None = None) -> Tensor:
    """The tensor's values. `external` has its bytes, if they are kept in another file."""
    dtype, shape = dtype_of(proto.data_type, f"Tensor {proto.name!r}"), list(proto.dims)
    if external is None and proto.data_location == TensorProto.EXTERNAL:
        raise InputError(
            f"Tensor {proto.name!r} is kept in another file: give the model's path, "
            "so that it can be found."
        )
    try:
        if min(shape, default=0) < 0:
            raise ValueError("negative size")
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        raw = external or bytearray(proto.raw_data or numpy_helper.to_array(proto).tobytes())
        return torch.frombuffer(raw, dtype=dtype).reshape(shape)
    except (ValueError, RuntimeError):
        raise FormatError(f"The data of tensor {proto.name!r} does not fit {shape}.") from None


def node_proto(node: Node, name_of: Callable[[str], str], outputs: list[str]) -> NodeProto:
    """An "onnx.*" node as it would stand in a file, whose name for a value is `name_of` it."""
    op_type, attrs = node.op.removeprefix(PREFIX), node.attrs
    schema = schema_of(op_type, attrs["opset"])
    if schema is None:
        raise InputError(f"ONNX has no operator {op_type} in opset {attrs['opset']}.")
    refs = [attrs.get(name) for name in schema.inputs]
    if schema.variadic:
        refs[-1:] = refs[-1] or []
    while len(refs) > schema.input_counts.start and refs[-1] is None:
        refs.pop()
    inputs = ["" if ref is None else name_of(ref.name) for ref in refs]
    proto = NodeProto(op_type=op_type, input=inputs, output=outputs, name=node.layer or None)

    for name, default in schema.defaults.items():
        value = attrs.get(name)
        if isinstance(value, Tensor):
            value = tensor_proto(name, value)
        elif isinstance(value, Body):
            outer = {inside: name_of(ref.name) for inside, ref in attrs["captured"].items()}
            title = f"{next(filter(None, outputs))}/{name}"
            value = _body_proto(value, title, outer, attrs["declared"][name])
        elif value is None or value == default:
            continue
        proto.attribute.append(helper.make_attribute(name, value, attr_type=schema.kinds[name]))
    return proto


def node_protos(nodes: Sequence[Node], name_of: Callable[[str], str]) -> list[NodeProto]:
    """Convert "onnx.*" nodes to protos. The nodes that pick from their outputs need none."""
    picks = [node for node in nodes if node.op == GETITEM]
    picked = {(node.inputs[0], node.attrs["args"][1]): name_of(node.name) for node in picks}
    protos = []
    for node in nodes:
        if node.op != GETITEM:
            name, count = name_of(node.name), node.attrs["outputs"]
            several = [picked.get((node.name, i), f"{name}.{i}") for i in range(count)]
            protos.append(node_proto(node, name_of, several if count > 1 else [name]))
    return protos


def _body_proto(body: Body, title: str, outer: dict[str, str], declared: Any) -> GraphProto:
    # Its own values are numbered under the title, which no other body has, so they shadow nothing.
    own = (*body.inputs, *(node.name for node in body.nodes))
    names = outer | {name: f"{title}:{number}" for number, name in enumerate(own)}
    nodes = node_protos(body.nodes, names.__getitem__)
    outputs: list[str] = []
    for name in body.outputs:
        written = names[name]
        if name not in own or written in outputs:  # each output must be a value of its own
            written = f"{title}:output{len(outputs)}"
            nodes.append(helper.make_node("Identity", [names[name]], [written]))
        outputs.append(written)
    inputs = [names[name] for name in body.inputs]
    return helper.make_graph(
        nodes, title, _value_infos(inputs, declared[0]), _value_infos(outputs, declared[1])
    )


def _value_infos(names: list[str], declarations: Any) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, NUMBERS[dtype], shape)
        if dtype is not None
        else ValueInfoProto(name=name)
        for name, (shape, dtype) in zip(names, declarations, strict=True)
    ]
