"""Graphs as a few lines of text, and small graphs to try an answer on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cocolab.graph import Graph
from cocolab.graph.node import Shape, TensorType
from cocolab.graph.pytorch.tracing import Freedom, trace

_USUAL = {"stride": (1, 1), "groups": 1, "clamp": None}  # the attributes that are listed otherwise


def traced(function: Callable[..., Any], *shapes: Shape) -> Graph:
    """The graph of a function on float32 tensors, just as it was written."""
    module = nn.Module()
    module.forward = function  # so that the inputs have the names of its arguments
    graph = trace(module, (tuple(map(torch.ones, shapes)), {}), Freedom.NONE)
    return graph.bind([TensorType(shape) for shape in shapes])


def listing(graph: Graph) -> str:
    """One line for each node: its name, operator, inputs, chief settings and type."""
    lines = [f"{source.name}: {graph.types[source.name]}" for source in graph.inputs]
    for node in graph.nodes:
        operands = [_operand(graph, name) for name in node.inputs]
        operands += [f"{k}={v}" for k, v in node.attrs.items() if _USUAL.get(k, v) != v]
        lines.append(f"{node.name} = {node.op}({', '.join(operands)}): {graph.types[node.name]}")
    return "\n".join([*lines, f"return {', '.join(graph.output_names)}"])


def _operand(graph: Graph, name: str) -> str:
    if (tensor := graph.constants.get(name)) is None:
        return name
    return f"{tensor.item():g}" if tensor.numel() == 1 else f"const{list(tensor.shape)}"
