"""Finds the loops that need no step, because the layer before them can apply their formula."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from cocolab.compiler.cpu.integers import Codings
from cocolab.compiler.formulas import Read, formula_of
from cocolab.graph import Graph, Node
from cocolab.kernels.epilogue import Activation, Role

# Each kernel that applies a formula has its own copies of it, which take time to generate.
LONGEST_ACTIVATION = 12


class Follower(NamedTuple):
    """A loop, as the activation of a layer."""

    name: str
    activation: Activation
    residual: str | None  # a second picture that it reads, which is ready before the layer runs


def followers_in(graph: Graph, in_torch: Collection[str], codings: Codings) -> dict[str, Follower]:
    """By the name of the layer. Its lowerer takes one with `CpuLowering.take_follower`."""
    readers, found = graph.readers(), {}
    ready = {source.name for source in graph.inputs}
    for node in graph.nodes:
        loop, *others = readers[node.name] or [node]
        is_private = not others and node.name not in graph.output_names
        is_loop = loop is not node and loop.op == "loop" and loop.name not in in_torch
        if is_private and is_loop and (follower := _follower(graph, node, loop, ready, codings)):
            found[node.name] = follower
        ready.add(node.name)
    return found


def _follower(
    graph: Graph, layer: Node, loop: Node, ready: Collection[str], codings: Codings
) -> Follower | None:
    kind, formula = graph.types[loop.name], formula_of(graph, codings.body_of(loop))
    operands, instructions = formula
    if (
        kind.dtype != torch.float32
        or len(kind.shape) != 4
        or len(instructions) > LONGEST_ACTIVATION
    ):
        return None
    if formula.has_checks:  # what lies beyond the picture would sound an alarm
        return None
    roles: list[Role] = []
    numbers, residual = np.zeros((kind.shape[1], len(operands)), np.float32), None
    for x, column in zip(operands, numbers.T, strict=True):
        if not isinstance(x, Read):
            roles.append("number")
            column[:] = x
        elif x.name in graph.constants and x.shape in ((1, 1, 1, 1), (1, len(column), 1, 1)):
            roles.append("number")
            column[:] = graph.constants[x.name].float().numpy(force=True).ravel()
        elif graph.types[x.name] == kind and x.name == layer.name:
            roles.append("output")
        elif graph.types[x.name] == kind and x.name in ready and not residual:
            roles.append("residual")
            residual = x.name
        else:
            return None
    if residual and "residual" in layer.attrs:
        return None
    return Follower(loop.name, Activation(tuple(roles), tuple(instructions), numbers), residual)
