"""Puts a network that came from a file into its pipeline as a graph.

Tracing it again would spell its operators in torch's terms, and some would lose their kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.apps.pixel_formats import Planes
from cocolab.graph import Graph, Ref, TensorType
from cocolab.graph.pytorch.tracing import Freedom, trace

Around = Callable[[Any], nn.Module]  # makes the pipeline, given a function for its network


class _WithoutNetwork(nn.Module):
    """The pipeline without its network, whose output it takes and whose input it returns."""

    def __init__(self, around: Around) -> None:
        super().__init__()
        self._around = around

    def forward(self, *given: Tensor) -> tuple[Planes, Tensor]:
        *planes, network_output = given
        network_inputs = []

        def network(picture: Tensor) -> Tensor:
            network_inputs.append(picture)
            return network_output

        return self._around(network).forward(*planes), network_inputs[0]


def spliced(around: Around, network: nn.Module, planes: Planes) -> Graph:
    """Builds the whole pipeline's graph, for planes of exactly these shapes."""
    inner = _as_it_is_called(around, network, planes)
    arguments = *planes, torch.zeros(inner.types[inner.output_names[0]].shape)
    outer = trace(_WithoutNetwork(around).eval(), (arguments, {}), Freedom.NONE).bind_to(arguments)
    (*inputs, network_output), (result, network_input) = outer.inputs, outer.result

    names = {name: f"network.{name}" for name in inner.types.keys() | inner.constants.keys()}
    types = {names[name]: kind for name, kind in inner.types.items()}
    constants = {names[name]: tensor for name, tensor in inner.constants.items()}
    names[inner.inputs[0].name] = network_input.name
    middle = [
        replace(node.reading(names), name=names[node.name], layer=f"network.{node.label}")
        for node in inner.nodes
    ]
    cut = 1 + [node.name for node in outer.nodes].index(network_input.name)
    whole = replace(
        outer,
        inputs=tuple(inputs),
        signature=(tuple(Ref(source.name) for source in inputs), {}),
        result=result,
        types=outer.types | types,
        traced=None,
        opset=inner.opset,
    )
    nodes = outer.nodes[:cut] + middle + outer.nodes[cut:]
    return whole.rebuilt(nodes, constants, {network_output.name: names[inner.output_names[0]]})


def _as_it_is_called(around: Around, network: nn.Module, planes: Planes) -> Graph:
    """The network's graph, at the shape that a run with no arithmetic shows it to be given."""
    found = []

    def stand_in(picture: Tensor) -> Tensor:
        traced = trace(network, ((torch.zeros(picture.shape),), {}))
        found.append(graph := traced.bind([TensorType.of(picture)]))
        return picture.new_empty(graph.types[graph.output_names[0]].shape)

    around(stand_in)(*(plane.to("meta") for plane in planes))
    return found[0]
