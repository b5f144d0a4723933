"""Runs a bound graph node by node, through the operators' references in torch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Node
from cocolab.graph.operators import run_checked

Run = Callable[[Node, list[Any]], Any]  # from a node and its operands to its result


def interpret(
    graph: Dataflow, inputs: Mapping[str, Any], run: Run | None = None
) -> Iterator[tuple[Node, list[Any], Any]]:
    """Yield each node with its operands and its result. A value is freed after its last reader.

    `run` takes the place of `run_checked`, so as to keep gradients or to change values.
    """
    values = {**graph.constants, **inputs}
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    for node in graph.nodes:
        operands = [values[name] for name in node.inputs]
        result = run(node, operands) if run else run_checked(node, operands, graph.types[node.name])
        values[node.name] = result
        yield node, operands, result
        for name in set(node.inputs):
            if last_reader[name] is node:
                del values[name]


def outputs_of(
    graph: Dataflow, inputs: Mapping[str, Any], run: Run | None = None
) -> dict[str, Any]:
    """Run the graph, and return its outputs by name."""
    given = {**graph.constants, **inputs}
    outputs = {name: given.get(name) for name in graph.output_names}
    for node, _, result in interpret(graph, inputs, run):
        if node.name in outputs:
            outputs[node.name] = result
    return outputs
