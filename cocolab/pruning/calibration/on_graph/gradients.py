"""How much a change inside a network changes its answers, from one pass backwards.

Push the answers in a random direction, and follow the push back to a layer. Its product with a
change of that layer's output, squared, is on average the damage that the change does: the
Gauss-Newton estimate. The damage is a squared error, which suits answers of any meaning, or for a
network that is known to be a classifier the divergence of its probabilities.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cocolab.graph import Graph, Node, run_node
from cocolab.graph.metadata import named_classes
from cocolab.pruning.calibration.on_graph.activations import arranged
from cocolab.support.progress import checkpoint

# Softened, so that a sample on which the network is sure still shows which classes come next.
TEMPERATURE = 2.0

Values = dict[str, Any]


def _forward(graph: Graph, batch: Tensor, watched: Collection[str]) -> Values:
    """Every value of the network. Gradients can be taken at the `watched` ones."""
    values = {**graph.constants, graph.inputs[0].name: batch}
    for node in graph.nodes:
        values[node.name] = run_node(node, [values[name] for name in node.inputs])
        if node.name in watched:
            values[node.name].requires_grad_()
    return values


def pushes(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Tensor]
) -> Iterator[tuple[Values, list[Tensor]]]:
    """For each batch, every value, and the push on each node's output as (sample, filter, place).

    Raises RuntimeError where torch cannot go backwards through the network.
    """
    generator, names = torch.Generator().manual_seed(0), [node.name for node in nodes]
    classes = named_classes(graph)
    for batch in inputs:
        checkpoint()
        with torch.enable_grad():
            values = _forward(graph, arranged(graph, batch), names)
            answers = [values[name] for name in graph.output_names]
            answers = [answer for answer in answers if getattr(answer, "requires_grad", False)]
            directions = [
                random_direction_of_logits(answer.detach(), generator)
                if classes > 1 and answer.shape[1:] == (classes,)
                else random_direction(answer.detach(), generator)
                for answer in answers
            ]
            outputs = [values[name] for name in names]
            found = torch.autograd.grad(answers, outputs, directions, materialize_grads=True)
        yield values, [by_filter(node, push) for node, push in zip(nodes, found, strict=True)]


def by_filter(node: Node, output: Tensor) -> Tensor:
    if node.op == "linear":
        return output.reshape(len(output) if output.ndim > 1 else 1, -1, output.shape[-1]).mT
    return output.flatten(2)


def filter_influence(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Tensor]
) -> dict[str, Tensor]:
    """By node, the damage done by noise of one size in each filter's output."""
    totals: Values = dict.fromkeys((node.name for node in nodes), 0)
    for _, found in pushes(graph, nodes, inputs):
        for node, push in zip(nodes, found, strict=True):
            totals[node.name] += push.square().sum(dim=(0, 2))
    return {
        name: total / total.mean() for name, total in totals.items() if 0 < total.mean() < torch.inf
    }


def random_direction(answer: Tensor, generator: torch.Generator) -> Tensor:
    """The push under which damage is half the squared error, relative to the answers' size."""
    size = answer.square().mean().sqrt().clamp(min=1e-12)
    return _signs(answer, generator) / size / answer.shape[1:].numel() ** 0.5


def random_direction_of_logits(answer: Tensor, generator: torch.Generator) -> Tensor:
    """The push under which damage is the divergence of each row's probabilities."""
    chances = (answer / TEMPERATURE).softmax(dim=1)
    spread = chances.sqrt() * _signs(answer, generator)
    return (spread - chances * spread.sum(dim=1, keepdim=True)) / TEMPERATURE


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator) * 2.0 - 1
