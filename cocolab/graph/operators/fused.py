"""Several operators as one: a `loop` of element-wise ones, or a `move`. The compiler makes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cocolab.graph.node import Body, Node, Shape
from cocolab.graph.operators.base import Operator


@dataclass(frozen=True)
class Fused(Operator):
    """Runs the operators in `body`, whose result has this `shape` and `dtype`.

    The body names the node's inputs in their order, and its only output is the node's result.
    """

    run_node: Callable[[Node, Sequence[Any]], Any]

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return node.attrs["shape"]

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        return node.attrs["dtype"]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        body: Body = node.attrs["body"]
        known = dict(zip(body.inputs, values, strict=True))
        for inner in body.nodes:
            known[inner.name] = self.run_node(inner, [known[name] for name in inner.inputs])
        return known[body.outputs[0]]
