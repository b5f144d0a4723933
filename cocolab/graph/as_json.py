"""A traced graph as JSON, and back. Nothing that is read is ever imported or evaluated."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import Node, Ref, refs_in
from cocolab.graph.storable import is_storable

_TORCH_VALUES = {
    str(value): value
    for value in (*vars(torch).values(), torch.device("cpu"))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device)
}


def encode_graph(graph: Graph) -> dict[str, Any]:
    """All but the constants."""
    if unlisted := sorted({node.op for node in graph.nodes if not is_storable(node.op)}):
        raise InputError(f"A .coco file cannot hold these operators: {', '.join(unlisted)}.")
    return {
        "inputs": [encode_value([i.name, i.shape, i.dtype]) for i in graph.inputs],
        "nodes": [
            [node.name, node.op, encode_value(node.attrs), node.layer] for node in graph.nodes
        ],
        "signature": encode_value(graph.signature),
        "result": encode_value(graph.result),
    }


def decode_graph(data: dict[str, Any], constants: dict[str, Tensor]) -> Graph:
    inputs = tuple(Input(*decode_value(source)) for source in data["inputs"])
    nodes = [
        Node.call(name, op, decode_value(attrs), path) for name, op, attrs, path in data["nodes"]
    ]
    graph = Graph(inputs, nodes, constants, *map(decode_value, (data["signature"], data["result"])))
    names = [source.name for source in inputs]
    defined = {*constants, *names}
    if len(defined) < len(constants) + len(names) or sorted(refs_in(graph.signature)) != sorted(
        names
    ):
        raise InputError("its inputs are not those of its signature")
    for node in nodes:
        if not is_storable(node.op):
            raise InputError(f"{node.op!r} is not one of cocolab's operators")
        if node.name in defined or not defined.issuperset(node.inputs):
            raise InputError(f"the node {node.name!r} is out of order")
        defined.add(node.name)
    if not defined.issuperset(graph.output_names):
        raise InputError("it returns a value that it never computes")
    return graph


def encode_value(value: Any) -> Any:
    """Numbers, text and lists stand for themselves; anything else is `{kind: contents}`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Ref():
            return {"ref": value.name}
        case Free():
            return {"free": dataclasses.astuple(value)}
        case list():
            return [encode_value(item) for item in value]
        case tuple() if hasattr(value, "_fields"):
            return {"record": [type(value).__name__, value._fields, encode_value(list(value))]}
        case tuple():
            return {"tuple": encode_value(list(value))}
        case Mapping():
            return {"dict": [encode_value([key, item]) for key, item in value.items()]}
    if str(value) in _TORCH_VALUES:
        return {"torch": str(value)}
    raise InputError(f"A .coco file cannot hold a {type(value).__name__}; use a tuple or a dict.")


def decode_value(data: Any) -> Any:
    match data:
        case list():
            return [decode_value(item) for item in data]
        case {"ref": str(name)}:
            return Ref(name)
        case {"free": [str(symbol), int(least), int() | None as most]}:
            return Free(symbol, least, most)
        case {"record": [name, fields, items]}:
            return collections.namedtuple(name, fields)(*decode_value(items))  # names are checked
        case {"tuple": items}:
            return tuple(decode_value(items))
        case {"dict": pairs}:
            return dict(decode_value(pairs))
        case {"torch": name}:
            return _TORCH_VALUES[name]
        case dict():
            raise InputError(f"it holds a value of the unknown kind {list(data)}")
    return data
