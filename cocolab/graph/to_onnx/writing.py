"""A bound graph as an ONNX model, and that as a file."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnx import ModelProto, ValueInfoProto, external_data_helper, helper

from cocolab.graph.calls.onnx_protos import GETITEM, NUMBERS, node_proto, tensor_proto
from cocolab.graph.dag import unused_name
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import TensorType
from cocolab.graph.to_onnx.forms import Forms
from cocolab.graph.to_onnx.size_checks import Condition, checked_inputs
from cocolab.graph.to_onnx.writer import Writer
from cocolab.support.files import write_together

USUAL_OPSET = 20  # for graphs that came from torch
# Protocol buffers hold 2 GiB at most, so the weights of a larger model go in a file beside it.
MOST_INNER_BYTES = 2**31 - 2**27
_LARGEST_KEPT_INSIDE = 1024


def model_of(
    graph: Graph, outputs: Sequence[Input], conditions: Sequence[Condition] = ()
) -> ModelProto:
    """Build the ONNX model of a bound graph.

    `outputs` names the results, and says what is known of them beyond the graph's types.
    """
    opset = max(graph.opset or USUAL_OPSET, 8)  # 8 has Expand, and changes nothing that 7 has
    fed = [source.name.removeprefix("%") for source in graph.inputs]
    writer = Writer(opset, [*fed, *(output.name for output in outputs)])
    forms = Forms(graph, writer, checked_inputs(writer, graph.inputs, conditions))
    wanted = dict(zip(graph.output_names, (output.name for output in outputs), strict=True))
    _write_nodes(graph, forms, wanted)
    written = {*fed, *(name for node in writer.nodes for name in node.output)}
    for name, output in zip(graph.output_names, outputs, strict=True):
        if output.name not in written:
            writer.nodes.append(helper.make_node("Identity", [forms.name_of(name)], [output.name]))
            written.add(output.name)
    labels: dict[str, int] = {}
    for proto in writer.nodes:  # runtimes refuse two nodes of one name
        proto.name = proto.name and unused_name(proto.name, labels)

    results = zip(outputs, (graph.types[name] for name in graph.output_names), strict=True)
    sources = [_declared(source.name.removeprefix("%"), source, None) for source in graph.inputs]
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(
            writer.nodes, "network", sources, [_declared(o.name, o, t) for o, t in results]
        ),
        opset_imports=opsets,
        ir_version=max(helper.find_min_ir_version_for(opsets), 4),  # 3 lists weights as inputs
        producer_name="cocolab",
        producer_version=version("cocolab"),
    )
    model.graph.initializer.extend(tensor_proto(*item) for item in writer.tensors.items())
    helper.set_model_props(model, dict(graph.metadata))
    return model


def _write_nodes(graph: Graph, forms: Forms, wanted: dict[str, str]) -> None:
    writer, names = forms.writer, forms.names
    picks = {
        (n.inputs[0], n.attrs["args"][1]): n.name for n in reversed(graph.nodes) if n.op == GETITEM
    }

    def named(name: str) -> str:
        return wanted.get(name) or writer.new_name(name.removeprefix("%"))

    def note(name: str) -> None:
        if isinstance(kind := graph.types[name], TensorType):
            forms.sizes.note(names[name], kind.shape)

    for source in graph.inputs:
        note(source.name)
    lists: dict[str, list[str]] = {}
    for node in graph.nodes:
        count, result = len(writer.nodes), named(node.name)
        if node.op == GETITEM:
            names[node.name] = lists[node.inputs[0]][node.attrs["args"][1]]
        elif node.op.startswith("onnx."):
            several = range(node.attrs["outputs"]) if node.attrs["outputs"] > 1 else ()
            lists[node.name] = [_picked(picks.get((node.name, n)), wanted, writer) for n in several]
            writer.nodes.append(node_proto(node, forms.name_of, lists[node.name] or [result]))
            names[node.name] = result
        else:
            writer.stem = result
            names[node.name] = forms.write(node)
            if len(writer.nodes) > count:
                names[node.name] = writer.rename_last(names[node.name], result)
                if not any(proto.name for proto in writer.nodes[count:]):
                    writer.nodes[-1].name = node.layer
        note(node.name)


def _picked(name: str | None, wanted: dict[str, str], writer: Writer) -> str:
    return wanted.get(name or "") or writer.new_name((name or "unused").removeprefix("%"))


def _declared(name: str, stated: Input, found: Any) -> ValueInfoProto:
    shape = None if stated.shape is None else list(stated.shape)
    if isinstance(found, TensorType):
        told = shape if shape and len(shape) == len(found.shape) else found.shape
        shape = list(map(_best_known, found.shape, told))
    sides = None if shape is None else [s.title if isinstance(s, Free) else s for s in shape]
    return helper.make_tensor_value_info(name, NUMBERS[stated.dtype], sides)


def _best_known(found: Any, told: Any) -> int | Free:
    """Merge what a file declared of a result with what binding found.

    Files often state a batch of 1 for a result, though the input's is free.
    """
    if isinstance(found, int):
        return found
    return told if isinstance(told, Free) and told.title else Free(found.name or "?")


def save(model: ModelProto, path: Path) -> None:
    tensors = model.graph.initializer
    files: dict[Path, list[bytes]] = {}
    if sum(len(tensor.raw_data) for tensor in tensors) > MOST_INNER_BYTES:
        beside, parts, offset = path.with_name(f"{path.name}.data"), [], 0
        for tensor in tensors:
            if len(data := tensor.raw_data) > _LARGEST_KEPT_INSIDE:
                external_data_helper.set_external_data(tensor, beside.name, offset, len(data))
                tensor.ClearField("raw_data")
                parts.append(data)
                offset += len(data)
        files[beside] = parts
    write_together(files | {path: [model.SerializeToString()]})
