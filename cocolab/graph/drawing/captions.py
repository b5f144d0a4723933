"""What a drawing says about each input, node and output of a graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Node, Ref, TensorType, leaves_of
from cocolab.graph.operators import WEIGHTED, weighted_inputs
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.printing import operator_name, type_text

ARROW = "•"  # stands for an operand that comes by an arrow
_MOST_ELEMENTS = 4
_TELLING = ("dim", "axis", "axes", "mode", "other", "index")


@dataclass(frozen=True)
class Caption:
    title: str
    detail: str
    name: str
    type: str
    layer: str = ""


def caption_of_node(graph: Dataflow, node: Node) -> Caption:
    parts = _arguments(graph, node) if "." in node.op else (_operands(graph, node), _settings(node))
    detail = " ".join(filter(None, parts))
    kind = type_text(graph.types.get(node.name)).removeprefix("float32")
    title = operator_name(node.op, node.attrs.get("clamp"))
    return Caption(title, detail, node.name.removeprefix("%"), kind, node.layer)


def caption_of_leaf(graph: Dataflow, name: str) -> Caption:
    """Describe an input, or a constant that the graph returns."""
    shown = name.removeprefix("%")
    if name in graph.constants:
        tensor = graph.constants[name]
        return Caption("constant", _elements(tensor), shown, str(TensorType.of(tensor)))
    declared = next(source for source in graph.inputs if source.name == name)
    return Caption("input", shown, "", str(graph.types.get(name) or declared))


def caption_of_output(graph: Dataflow, number: int, count: int) -> Caption:
    if len(graph.outputs) == count:
        return Caption("output", graph.outputs[number].name.removeprefix("%"), "", "")
    return Caption("output", str(number) if count > 1 else "", "", "")


def _operands(graph: Dataflow, node: Node) -> str:
    """Write a node's operands. Constants get no boxes, and are written where they stand."""

    def written(name: str) -> str:
        if name not in graph.constants:
            return ARROW
        return _elements(graph.constants[name]) or f"const{list(graph.constants[name].shape)}"

    if node.op in WEIGHTED and node.inputs[1] in graph.constants:
        _, weight, bias, _ = weighted_inputs(node, node.inputs)
        return "x".join(map(str, graph.constants[weight].shape)) + " + bias" * (bias is not None)
    parts = [written(name) for name in node.inputs]
    if node.op == "matmul":
        parts = [part + "ᵀ" * flip for part, flip in zip(parts, node.attrs["flipped"], strict=True)]
    if node.op == "pow":
        parts.append(f"{node.attrs['exponent']:g}")
    return "" if set(parts) <= {ARROW} or node.op == "batch_norm" else f"({', '.join(parts)})"


def _elements(tensor: Tensor) -> str:
    """The numbers of a constant that is small enough to read, or else nothing."""
    if not 0 < tensor.numel() <= _MOST_ELEMENTS or tensor.squeeze().ndim > 1:
        return ""
    numbers = [f"{n:.4g}" if isinstance(n, float) else str(n) for n in tensor.flatten().tolist()]
    return numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers)}]"


def _arguments(graph: Dataflow, node: Node) -> Iterator[str]:
    """Write a torch or ONNX call's constants, and the settings that tell the most."""
    for key, given in node.attrs.items():
        refs = leaves_of(given, Ref)
        if not refs and key in _TELLING and given is not None:
            yield f"{key}={given}"
        elif len(refs) == 1 and refs[0].name in graph.constants:
            numbers = _elements(graph.constants[refs[0].name])
            yield f"{key}={numbers}" if numbers else key


def _settings(node: Node) -> str:
    """What the operator's name and the result's shape do not tell."""
    attrs = node.attrs
    match node.op:
        case "transpose":
            return str(tuple(attrs["order"]))
        case "slice":
            return f"[{', '.join(map(_index, attrs['index']))}]"
        case "concat":
            return f"axis {attrs['axis']}"
        case "pad":
            return f"with {attrs['value']:g}"
        case "clamp" if attrs["clamp"] != (0, math.inf):
            return "{:g} to {:g}".format(*attrs["clamp"])
    return ""


def _index(part: Any) -> str:
    if not isinstance(part, tuple):
        return str(part)
    if part == WHOLE:
        return ":"
    start, stop, step = ("" if n == usual else n for n, usual in zip(part, WHOLE, strict=True))
    return f"{start}:{stop}:{step}".removesuffix(":" if step == "" else "")
