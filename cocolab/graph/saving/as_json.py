"""A graph as JSON, and back. Nothing that it names is ever imported or evaluated."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import sizes
from cocolab.graph.graph import Graph
from cocolab.graph.hugging_face.models import Origin, cache_of, is_cache, origin_of, output_of
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import Body, Node, Ref, leaves_of, refs_in
from cocolab.graph.saving.allowed import check_node, is_storable
from cocolab.graph.sizes import Atom, Dim, Size
from cocolab.support.outputs import fields_of, is_structure, structure_of

# Of lists and dicts in the JSON. A body inside a body takes 7 of these levels.
DEEPEST = 128

_TORCH_VALUES: dict[str, Any] = {
    str(value): value
    for value in (*vars(torch).values(), torch.device("cpu"))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device)
}


def encode_graph(graph: Graph) -> dict[str, Any]:
    """Encode all of a graph but its constants."""
    if unlisted := sorted({node.op for node in _all_of(graph.nodes) if not is_storable(node.op)}):
        raise InputError(f"A .coco file cannot hold these operators: {', '.join(unlisted)}.")
    for node in _all_of(graph.nodes):  # now, rather than when the file is opened
        check_node(node)
    data = {
        "inputs": _encode_declared(graph.inputs),
        "nodes": list(map(_encode_node, graph.nodes)),
        "signature": encode_value(graph.signature),
        "result": encode_value(graph.result),
    }
    if graph.opset is not None:
        data |= {"opset": graph.opset, "outputs": _encode_declared(graph.outputs)}
    if _is_too_deep(data):
        raise InputError(f"A .coco file cannot hold a graph that nests over {DEEPEST} levels deep.")
    return data


def decode_graph(data: dict[str, Any], constants: dict[str, Tensor]) -> Graph:
    if _is_too_deep(data):
        raise InputError(f"it nests over {DEEPEST} levels deep")
    graph = Graph(
        _decode_declared(data["inputs"]),
        [_decode_node(*entry) for entry in data["nodes"]],
        constants,
        signature=decode_value(data["signature"]),
        result=decode_value(data["result"]),
        opset=data.get("opset"),
        outputs=_decode_declared(data.get("outputs", [])),
    )
    names = [source.name for source in graph.inputs]
    is_repeated = len({*constants, *names}) < len(constants) + len(names)
    if is_repeated or sorted(refs_in(graph.signature)) != sorted(names):
        raise InputError("its inputs are not those of its signature")
    _check_nodes(graph.nodes, {*constants, *names}, graph.output_names)
    return graph


def _check_nodes(nodes: Iterable[Node], defined: set[str], results: Iterable[str]) -> None:
    for node in nodes:
        check_node(node)
        if node.name in defined or not defined.issuperset(node.inputs):
            raise InputError(f"the node {node.name!r} is out of order")
        for body in _bodies(node):
            _check_nodes(body.nodes, {*body.inputs, *node.attrs["captured"]}, body.outputs)
        defined.add(node.name)
    if not defined.issuperset(results):
        raise InputError("it returns a value that it never computes")


def _bodies(node: Node) -> list[Body]:
    return leaves_of(dict(node.attrs), Body)


def _all_of(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in _bodies(node):
            yield from _all_of(body.nodes)


def _is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(DEEPEST):
        nests = (item for item in level if isinstance(item, dict | list | tuple))
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    return bool(level)


def _encode_declared(declared: Sequence[Input]) -> list[Any]:
    return [encode_value([each.name, each.shape, each.dtype]) for each in declared]


def _decode_declared(data: list[Any]) -> tuple[Input, ...]:
    return tuple(Input(*decode_value(each)) for each in data)


def _encode_node(node: Node) -> list[Any]:
    """Encode a node.

    A call's inputs are the `Ref`s among its arguments. cocolab's own operators list theirs.
    """
    entry = [node.name, node.op, encode_value(node.attrs), node.layer]
    return entry if "." in node.op else [*entry, list(node.inputs)]


def _decode_node(name: str, op: str, attrs: Any, layer: str, inputs: Sequence[str] = ()) -> Node:
    if "." in op:
        return Node.call(name, op, decode_value(attrs), layer)
    return Node(name, op, tuple(inputs), decode_value(attrs), layer)


def encode_value(value: Any) -> Any:
    """Encode an attribute, a signature or a result.

    Numbers, text and lists stand for themselves; anything else is `{kind: contents}`.
    """
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Ref():
            return {"ref": value.name}
        case Free():
            return {"free": dataclasses.astuple(value)}
        case Size():
            return {"size": [[times, *map(_encode_atom, atoms)] for atoms, times in value.terms]}
        case Body():
            return {"body": [value.inputs, list(map(_encode_node, value.nodes)), value.outputs]}
        case Tensor():  # an attribute, and so small
            flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.flatten())
            return {
                "tensor": [str(value.dtype), list(value.shape), flat.view(torch.uint8).tolist()]
            }
        case list():
            return [encode_value(item) for item in value]
        case tuple() if hasattr(value, "_fields"):
            return {"record": [type(value).__name__, value._fields, encode_value(list(value))]}
        case tuple():
            return {"tuple": encode_value(list(value))}
        case Mapping() if origin := origin_of(value):
            return {"output": [*origin, encode_value(dict(value))]}
        case _ if is_cache(value):
            from cocolab.graph.hugging_face.key_value_caches import parts_of

            return {"cache": encode_value(parts_of(value))}
        case Mapping():
            return {"dict": [encode_value([key, item]) for key, item in value.items()]}
        case _ if is_structure(value):
            return {"structure": [type(value).__name__, encode_value(fields_of(value))]}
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
        case {"size": terms}:
            return sum(sizes.product([times, *map(_decode_atom, atoms)]) for times, *atoms in terms)
        case {"body": [inputs, nodes, outputs]}:
            return Body(tuple(inputs), tuple(_decode_node(*n) for n in nodes), tuple(outputs))
        case {"tensor": [dtype, shape, content]}:
            return torch.tensor(content, dtype=torch.uint8).view(_TORCH_VALUES[dtype]).view(shape)
        case {"record": [name, fields, items]}:
            return collections.namedtuple(name, fields)(*decode_value(items))  # names are checked
        case {"structure": [str(name), fields]}:
            return structure_of(name, decode_value(fields))  # names are checked
        case {"tuple": items}:
            return tuple(decode_value(items))
        case {"dict": pairs}:
            return dict(decode_value(pairs))
        case {"output": [str(module), str(name), fields, items]}:
            return output_of(Origin(module, name, tuple(fields)), decode_value(items))
        case {"cache": list(parts)}:
            return cache_of(decode_value(parts))
        case {"torch": name}:
            return _TORCH_VALUES[name]
        case dict():
            raise InputError(f"it holds a value of the unknown kind {list(data)}")
    return data


def _encode_atom(atom: Atom) -> list[Any]:
    return [atom.kind, *map(encode_value, atom.parts)]


def _decode_atom(data: Any) -> Dim:
    """Work an atom out anew, so that a file cannot claim bounds that its formula lacks."""
    match data:
        case ["symbol", str(name)]:
            return sizes.symbol(name)
        case ["unknown", str(name)]:
            return sizes.unknown(name)
        case [str(kind), *parts] if kind in sizes.FUNCTIONS:
            return functools.reduce(sizes.FUNCTIONS[kind], decode_value(parts))
    raise InputError("it holds a size of an unknown kind")
