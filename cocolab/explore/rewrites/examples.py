"""What the rewrite explorer looks at: a graph before any rule, and inputs to run it on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cocolab.errors import InputError
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, random_inputs
from cocolab.graph.node import Ref, TensorType, fill, is_static
from cocolab.graph.pytorch.tracing import Freedom, trace
from cocolab.graph.rewriting.rule import Rule
from cocolab.graph.signature import arguments_of, match
from cocolab.graph.simplifier import Model, bound

FREE_BATCH, FREE_SIDE = 1, 64  # many networks halve a picture five or six times


@dataclass(frozen=True)
class Example:
    """A graph, bound to the shapes of its `inputs`, with a `note` on where those came from."""

    graph: Graph
    inputs: Mapping[str, Tensor]
    note: str


class Wasteful(nn.Module):
    """A network with something for every family of rules to do."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.utils.skip_init(nn.Conv2d, 3, 10, 3), nn.BatchNorm2d(10)
        generator = torch.Generator().manual_seed(0)  # the caller's random numbers are left alone
        for tensor in (*self.parameters(), self.norm.running_mean):
            assert tensor is not None
            nn.init.normal_(tensor, std=0.3, generator=generator)

    def forward(self, picture: Tensor, a: Tensor, b: Tensor, c: Tensor, x: Tensor) -> Any:
        features = self.norm(self.conv(functional.pad(picture, (1, 1, 1, 1)))).relu().relu()
        rows = (features.flatten(1).reshape(10, 100).t() / 5).t()
        scores = a @ (b @ c) + rows
        gate = (x.expand(20, 100) ** 2)[:10]
        return scores * gate + scores * x, x * torch.ones(100) + 0


def title_of(model: Model) -> str:
    return Path(model).name if isinstance(model, str | os.PathLike) else type(model).__name__


def example_of(model: Model, example: Any, shapes: Mapping[str, Any] | None) -> Example:
    graph = replace(bound(model, example, shapes), rewrites=[])
    if example is not None:
        given = match(graph.signature, arguments_of(example))
        inputs = {name: tensor.clone() for name, tensor in given.items()}
        return Example(graph, inputs, "Measured on your example.")
    types = _sized(graph)
    note = "No example was given, so it is measured on seeded random inputs"
    if types != graph.input_types:
        graph = graph.bind(types)
        note += (
            f". A free size is {FREE_BATCH} on a first axis and {FREE_SIDE} elsewhere, "
            "unless shapes= says otherwise"
        )
    return Example(graph, random_inputs(graph.inputs, graph.input_types), f"{note}.")


def wasteful_example() -> Example:
    inputs = tuple(map(torch.zeros, [(1, 3, 10, 10), (10, 100), (100, 10), (10, 100), (100,)]))
    return _with_zeros(trace(Wasteful().eval(), (inputs, {}), Freedom.NONE).bind())


def example_for_rule(rule: Rule) -> Example:
    """A rule's own example, with inputs called x, y, z..., as in the rules' descriptions."""
    graph = rule.example.graph.general
    names = {old.name: f"%{new}" for old, new in zip(graph.inputs, "xyzuvw", strict=False)}
    lettered = replace(
        graph.rebuilt(graph.nodes, renamed=names),
        inputs=tuple(replace(old, name=names.get(old.name, old.name)) for old in graph.inputs),
        signature=fill(graph.signature, lambda name: Ref(names.get(name, name))),
    )
    return _with_zeros(lettered.bind(rule.example.types))


def _with_zeros(graph: Graph) -> Example:
    inputs = random_inputs(graph.inputs, graph.input_types)
    for tensor in inputs.values():
        if tensor.numel() > 2:
            tensor.view(-1)[:2] = torch.tensor([-0.0, 0.0])
    return Example(graph, inputs, "Measured on seeded random inputs, with zeros of both signs.")


def _sized(graph: Graph) -> list[TensorType]:
    """The types of the inputs, with a number for each free size."""
    sizes: dict[str, int] = {}

    def size(side: int | Free, usual: int) -> int:
        if isinstance(side, int):
            return side
        allowed = max(side.least, usual if side.most is None else min(usual, side.most))
        return sizes.setdefault(side.title or side.symbol, allowed)

    if is_static(graph.input_types):
        return graph.input_types
    types = []
    for source in graph.inputs:
        if source.shape is None:
            name = source.name.removeprefix("%")
            raise InputError(f"The shape of {name!r} is not stated. Give an example, or shapes=.")
        sides = (size(s, FREE_SIDE if axis else FREE_BATCH) for axis, s in enumerate(source.shape))
        types.append(TensorType(tuple(sides), source.dtype))
    return types
