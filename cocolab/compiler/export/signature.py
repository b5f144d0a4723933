"""A network's inputs and outputs, as a C function takes them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cocolab.errors import InputError
from cocolab.graph import Graph, Ref, TensorType
from cocolab.support.torch_private import pytree

C_TYPES = {
    torch.float32: "float",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
_LONGEST_IDENTIFIER = 48


class Port(NamedTuple):
    value: str  # its name in the graph
    name: str  # the user's
    identifier: str  # in C
    type: TensorType


def inputs_of(graph: Graph) -> list[Port]:
    named = [(source.name, source.name.lstrip("%")) for source in graph.inputs]
    return list(_ports("in", graph, named))


def outputs_of(graph: Graph, traced: Graph) -> list[Port]:
    """The result's tensors, named as the ONNX file has them, or else by their places in it."""
    leaves, _ = pytree.tree_flatten_with_path(graph.result)
    named = [(leaf.name, _name_of(path)) for path, leaf in leaves if isinstance(leaf, Ref)]
    if not named:
        raise InputError("The network returns no tensor, so there is nothing to export.")
    if len(traced.outputs) == len(named):
        declared = (output.name.lstrip("%") for output in traced.outputs)
        named = list(zip(graph.output_names, declared, strict=True))
    return list(_ports("out", graph, named))


def _name_of(path: tuple[Any, ...]) -> str:
    """Name a place in the result, such as `boxes.0` for the first item under the key "boxes"."""
    keys = (str(key).strip(".[]").strip("'") for key in path)
    return ".".join(keys) or "result"


def _ports(prefix: str, graph: Graph, named: list[tuple[str, str]]) -> Iterator[Port]:
    taken = set()
    for number, (value, name) in enumerate(named):
        kind = graph.types[value]
        if kind.dtype not in C_TYPES:
            raise InputError(
                f"The {prefix}put {name!r} is {kind}. An exported network takes and gives only "
                f"{', '.join(str(dtype).removeprefix('torch.') for dtype in C_TYPES)}."
            )
        words = re.findall("[a-z0-9]+", name[:_LONGEST_IDENTIFIER].lower()) or [str(number)]
        identifier = "_".join([prefix, *words])
        while identifier in taken:
            identifier += f"_{number}"
        taken.add(identifier)
        yield Port(value, name, identifier, kind)
