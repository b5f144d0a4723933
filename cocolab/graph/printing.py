"""A graph as text, with a line for each node. `print(graph)` shows it.

%x: float32[1, 3, 8, 8]
%relu = conv2d(%x, const[4, 3, 3, 3], const[4], clamp=(0, inf)): float32[1, 4, 6, 6]
return %relu
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Body, Node, Ref

# What is left out of a line: attributes at their usual values, and the ONNX reader's own notes.
_USUAL = {"stride=(1, 1)", "dilation=(1, 1)", "padding=(0, 0, 0, 0)", "groups=1", "eps=1e-05"}
_USUAL |= {"flipped=(False, False)"}
_NOTES = ("call", "opset", "outputs", "declared", "pieces")

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "and"}
_SIGNS |= {"or_": "or", "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//"}
_SIGNS |= {"mod": "%", "pow": "**"}
_DEEPEST = 8


def text_of(graph: Dataflow) -> str:
    """List the inputs, each node with its operands, attributes and type, and the results."""
    lines = [f"{source.name}: {graph.types.get(source.name) or source}" for source in graph.inputs]
    lines += _lines(graph.nodes, graph.output_names, graph.constants, graph.types)
    return "\n".join(lines)


def _lines(
    nodes: Sequence[Node],
    outputs: Sequence[str],
    constants: Mapping[str, Tensor],
    types: Mapping[str, Any],
) -> Iterator[str]:
    for node in nodes:
        kind = f": {type_text(types[node.name])}" if node.name in types else ""
        yield f"{node.name} = {node.op}({', '.join(_arguments(node, constants))}){kind}"
        for key, body in node.attrs.items():
            if isinstance(body, Body):
                yield f"    {key}({', '.join(body.inputs)}):"
                yield from (f"        {line}" for line in _lines(body.nodes, body.outputs, {}, {}))
    yield f"return {', '.join(_text(Ref(name), constants) for name in outputs)}"


def _arguments(node: Node, constants: Mapping[str, Tensor]) -> Iterator[str]:
    if "." not in node.op:  # a call has its inputs among its attributes
        yield from (_text(Ref(name), constants) for name in node.inputs)
    for key, value in node.attrs.items():
        if value is None or value is False or isinstance(value, Body) or key in _NOTES:
            continue
        if (text := f"{key}={_text(value, constants)}") not in _USUAL:
            yield text


def _text(value: Any, constants: Mapping[str, Tensor]) -> str:
    match value:
        case Ref(name):
            return _text(constants[name], constants) if name in constants else name
        case Tensor():
            return _text(value.item(), {}) if value.numel() == 1 else f"const{list(value.shape)}"
        case list() | tuple():
            items = ", ".join(_text(item, constants) for item in value)
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        case dict():
            return f"{{{', '.join(f'{k}: {_text(v, constants)}' for k, v in value.items())}}}"
        case float():
            return f"{value:g}"
    return repr(value)


def type_text(kind: Any) -> str:
    if isinstance(kind, list | tuple):
        return f"({', '.join(type_text(part).removeprefix('float32') for part in kind)})"
    return "?" if kind is None else str(kind)


def operator_name(op: str, clamp: object = None) -> str:
    """Name an operator as people do: `softmax` for `aten.softmax.int`, `relu` for that clamp."""
    if op == "clamp" and clamp == (0, math.inf):
        return "relu"
    return op.split(".")[1] if "." in op else op


def expression(value: Any, nodes: Mapping[str, Node], depth: int = 0) -> str:
    """Write a size or a condition as the Python that computes it, like `(x.shape[3] % 2) == 0`."""
    if not isinstance(value, Ref):
        return str(value)
    if (node := nodes.get(value.name)) is None or depth > _DEEPEST:
        return value.name.lstrip("%")
    if node.op == "aten.sym_size.int":
        return f"{node.inputs[0].lstrip('%')}.shape[{node.attrs['dim']}]"
    parts = [expression(each, nodes, depth + 1) for each in node.attrs.get("args", ())[:3]]
    function = node.op.partition(".")[2].removeprefix("sym_")
    if function == "not":
        return f"not {parts[0]}"
    if function not in _SIGNS:
        return f"{function}({', '.join(parts)})"
    text = f" {_SIGNS[function]} ".join(parts)
    return f"({text})" if depth else text
