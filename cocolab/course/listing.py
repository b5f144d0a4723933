"""Graphs as a few lines of text, and small graphs to try an answer on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cocolab.graph import Graph
from cocolab.graph.node import Shape, TensorType
from cocolab.graph.pytorch.tracing import Freedom, trace


def traced(function: Callable[..., Any], *shapes: Shape) -> Graph:
    """The graph of a function on float32 tensors, just as it was written."""
    module = nn.Module()
    module.forward = function  # so that the inputs have the names of its arguments
    graph = trace(module, (tuple(map(torch.ones, shapes)), {}), Freedom.NONE)
    return graph.bind([TensorType(shape) for shape in shapes])


def listing(graph: Graph) -> str:
    """Return the graph as text, as `print` shows it."""
    return str(graph)
