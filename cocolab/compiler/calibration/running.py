"""Runs a graph in torch on the calibration data, as quickly as torch can."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cocolab.compiler.calibration.samples import Inputs
from cocolab.compiler.variants import Types
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.interpreter import interpret
from cocolab.graph.node import is_static
from cocolab.graph.operators import WEIGHTED, epilogue_of, run_checked, weighted_inputs
from cocolab.support.products import FEWEST_MULTIPLICATIONS, product

ENOUGH_VALUES, _FEWEST_BATCHES = 2**25, 12


def types_of(inputs: Inputs) -> Types:
    return tuple(map(TensorType.of, inputs.values()))


def converted(graph: Graph, inputs: Inputs) -> Inputs:
    """Give the inputs the graph's types, since halves are computed in float32."""
    kinds = zip(graph.inputs, graph.input_types, strict=True)
    return {each.name: inputs[each.name].to(kind.dtype) for each, kind in kinds}


def few_first(given: Sequence[Inputs], graph: Graph) -> tuple[list[Inputs], int]:
    """Shuffle the batches, and say how many to check a layer on: all, if they are cheap."""
    kinds = (graph.types[node.name] for node in graph.nodes)
    values = sum(kind.size for kind in kinds if isinstance(kind, TensorType) and is_static(kind))
    count = min(max(ENOUGH_VALUES // max(values, 1), _FEWEST_BATCHES), len(given))
    return random.Random(0).sample(given, len(given)), count


class Runner:
    """Keeps pictures channels-last and gives large layers to oneDNN, which doubles their speed."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        minds_order = any("view" in node.op or "strided" in node.op for node in graph.nodes)
        kinds = ("linear",) if minds_order else WEIGHTED
        layers = (n for n in graph.nodes if n.op in kinds and n.inputs[1] in graph.constants)
        self._weights = {n.name: _arranged(n, graph.constants[n.inputs[1]]) for n in layers}

    def __call__(self, inputs: Inputs) -> Iterator[tuple[Node, list[Any], Any]]:
        """Give each node with its operands and its result."""
        return interpret(self.graph, converted(self.graph, inputs), self.run)

    def run(self, node: Node, operands: list[Any]) -> Any:
        if node.name not in self._weights:
            return run_checked(node, operands)
        x, _, bias, _ = weighted_inputs(node, operands)
        weight, attrs = self._weights[node.name], node.attrs
        is_plain = attrs.keys().isdisjoint(epilogue_of(node))
        if node.op == "linear" and is_plain:
            return product(x, weight.T) if bias is None else product(x, weight.T).add_(bias)
        if node.op != "linear":
            x = x.contiguous(memory_format=torch.channels_last)
        is_even = node.op == "conv2d" and attrs["padding"][:2] == attrs["padding"][2:]
        if is_even and is_plain and _suits_onednn(x, weight):  # torch gives 1x1 layers to MKL
            window = attrs["padding"][:2], attrs["stride"], attrs["dilation"]
            return torch.mkldnn_convolution(x, weight, bias, *window, attrs["groups"])
        return run_checked(node, [x, weight, *operands[2:]])


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_large = x.numel() * len(weight) >= FEWEST_MULTIPLICATIONS
    return is_large and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _arranged(node: Node, weight: Tensor) -> Tensor:
    """Put a weight in the order in which torch reads it, or every call would copy it."""
    if node.op == "winograd2d":
        return weight.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)
    return weight.contiguous(memory_format=torch.channels_last) if node.op == "conv2d" else weight
