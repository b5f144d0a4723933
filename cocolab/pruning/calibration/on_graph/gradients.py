"""Takes gradients at a graph's layers, along the random directions of `directions.py`."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cocolab.graph import Graph, Node
from cocolab.graph.interpreter import Run, interpret
from cocolab.graph.metadata import named_classes
from cocolab.pruning.calibration.directions import random_direction, random_direction_of_logits
from cocolab.pruning.calibration.influence import GradientSums, Influence
from cocolab.pruning.calibration.on_graph.activations import arranged, quick_runner
from cocolab.pruning.calibration.samples import in_small_batches
from cocolab.support.progress import checkpoint

Values = dict[str, Any]


def _forward(graph: Graph, batch: Tensor, watched: Collection[str], run: Run) -> Values:
    """Computes every value of the network, so that gradients can be taken at the `watched` ones."""
    inputs = {graph.inputs[0].name: batch}
    values = graph.constants | inputs
    for node, _, result in interpret(graph, inputs, run):
        values[node.name] = result.requires_grad_() if node.name in watched else result
    return values


def output_gradients(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Tensor]
) -> Iterator[tuple[Values, list[Tensor]]]:
    """Yields a few samples' values at a time, and the gradient at each node.

    Raises RuntimeError where torch cannot go backwards through the network.
    """
    generator, names = torch.Generator().manual_seed(0), [node.name for node in nodes]
    classes, run = named_classes(graph), quick_runner(graph.nodes, graph.constants)
    graph, inputs = in_small_batches(graph, inputs)
    for batch in inputs:
        checkpoint()
        with torch.enable_grad():
            values = _forward(graph, arranged(graph, batch), names, run)
            answers = [values[name] for name in graph.output_names]
            answers = [answer for answer in answers if getattr(answer, "requires_grad", False)]
            directions = [
                random_direction_of_logits(answer.detach(), generator)
                if classes > 1 and answer.shape[1:] == (classes,)
                else random_direction(answer.detach(), generator)
                for answer in answers
            ]
            outputs = [values[name] for name in names]
            found = list(torch.autograd.grad(answers, outputs, directions, materialize_grads=True))
        yield values, found
        for each in values, found, outputs:  # or the caller would hold two batches' at once
            each.clear()


def by_filter(node: Node, output: Tensor) -> Tensor:
    """Reshapes a layer's output to (sample, filter, place)."""
    if node.op == "linear":
        return output.reshape(len(output) if output.ndim > 1 else 1, -1, output.shape[-1]).mT
    return output.flatten(2)


def filter_influence(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Tensor]
) -> dict[str, Influence]:
    """By node, the damage done by noise of one size in each filter's output."""
    sums = {}
    for node in nodes:
        shape = graph.constants[node.inputs[1]].shape
        sums[node.name] = GradientSums(shape[0], shape[2] - 2 if node.op == "winograd2d" else 1)
    for _, found in output_gradients(graph, nodes, inputs):
        for node, gradient in zip(nodes, found, strict=True):
            sums[node.name].add(by_filter(node, gradient) if node.op == "linear" else gradient)
    return {name: known for name, each in sums.items() if (known := each.influence())}
