"""Runs a graph over all the calibration data at once, a few nodes at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cocolab.graph import Graph, Node, run_node
from cocolab.graph.interpreter import Run
from cocolab.graph.winograd import TRANSFORMS, on_both_axes
from cocolab.support.products import product
from cocolab.support.progress import checkpoint


@dataclass
class ForwardPass:
    """A pass through the graph that runs only as far as it is asked to.

    No node runs twice, and a value is dropped after its last reader.

    `constants` may be changed between calls; nodes that have not run yet see the change.
    """

    pending: list[Node]
    constants: dict[str, Tensor]
    batches: list[dict[str, Any]]

    @classmethod
    def start(cls, graph: Graph, inputs: Sequence[Tensor]) -> "ForwardPass":
        constants = {name: arranged(graph, tensor) for name, tensor in graph.constants.items()}
        batches = [{graph.inputs[0].name: arranged(graph, batch)} for batch in inputs]
        return cls(list(graph.nodes), constants, batches)

    def fork(self) -> "ForwardPass":
        """Makes a pass that shares the work done so far, and goes on alone."""
        batches = [dict(values) for values in self.batches]
        return replace(self, constants=dict(self.constants), batches=batches)

    def get(self, name: str) -> list[Tensor]:
        """Runs up to a value, and returns it for each batch. A reader of it must be yet to run."""
        needed = sources(self.pending, name)
        now = [node for node in self.pending if node.name in needed]
        self.pending = [node for node in self.pending if node.name not in needed]
        later = {name}.union(*(node.inputs for node in self.pending))
        last_reader = {read: node for node in now for read in node.inputs if read not in later}
        run = quick_runner(now, self.constants)

        for values in self.batches:
            checkpoint()
            for node in now:
                values[node.name] = run(node, [self._read(values, n) for n in node.inputs])
                for read in node.inputs:
                    if last_reader.get(read) is node:
                        values.pop(read, None)
        return [self._read(values, name) for values in self.batches]

    def _read(self, values: Mapping[str, Any], name: str) -> Any:
        return values[name] if name in values else self.constants[name]


def run_quickly(node: Node, operands: list[Any]) -> Any:
    """Runs a node as `run_node` does, but a linear layer by the quicker `product`."""
    if node.op != "linear" or node.attrs:
        return run_node(node, operands)
    x, weight, *bias = operands
    return product(x, weight.T) + bias[0] if bias else product(x, weight.T)


def quick_runner(nodes: Sequence[Node], constants: Mapping[str, Tensor]) -> Run:
    """As `run_quickly`, for these nodes and weights. A Winograd layer may run by its taps."""
    layers = (node for node in nodes if node.op == "winograd2d" and node.inputs[1] in constants)
    taps = {node.name: _taps_of(constants[node.inputs[1]]) for node in layers}

    def run(node: Node, operands: list[Any]) -> Any:
        if (kernels := taps.get(node.name)) is None:
            return run_quickly(node, operands)
        attrs = {**node.attrs, "stride": (1, 1), "dilation": (1, 1), "groups": 1}
        plain = Node(node.name, "conv2d", node.inputs, attrs)
        return run_node(plain, [operands[0], kernels, *operands[2:]])

    return run


def _taps_of(places: Tensor) -> Tensor | None:
    """The 3x3 kernels with these places, which torch runs sooner. A pruned layer has none."""
    transform = on_both_axes(TRANSFORMS[places.shape[2] - 2].weights, places)
    rows = places.reshape(-1, len(transform))
    taps = rows @ transform.double().pinverse().to(places).T
    if not torch.dist(taps @ transform.T, rows) <= 1e-6 * rows.norm():
        return None
    return taps.view(*places.shape[:2], 3, 3).contiguous(memory_format=torch.channels_last)


def arranged(graph: Graph, tensor: Tensor) -> Tensor:
    """Makes a tensor channels-last, in which convolutions are quicker.

    Not if the graph has a view, which depends on the order in memory.
    """
    if tensor.ndim != 4 or any("view" in node.op or "strided" in node.op for node in graph.nodes):
        return tensor
    return tensor.contiguous(memory_format=torch.channels_last)


def sources(nodes: Sequence[Node], name: str) -> set[str]:
    """The value's name, and that of every value and constant that these nodes make it from."""
    found = {name}
    for node in reversed(nodes):
        if node.name in found:
            found.update(node.inputs)
    return found
