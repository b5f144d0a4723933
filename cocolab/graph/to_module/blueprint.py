"""What it takes to turn one node into one of torch's layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cocolab.graph.node import Node, Ref

Keys = Mapping[str, str]  # the `state_dict` key of each of a layer's tensors


def plainly(layer: nn.Module, node: Node, *values: Tensor) -> Any:
    return layer(*values)


@dataclass(frozen=True)
class Call:
    """How a layer stands in for its node: `how(layer, node, *the values of inputs)`."""

    inputs: tuple[str, ...]
    how: Callable[..., Any] = plainly

    def reading(self, renamed: Mapping[str, str]) -> "Call":
        return Call(tuple(renamed.get(name, name) for name in self.inputs), self.how)


@dataclass(frozen=True)
class Blueprint:
    layer: nn.Module  # on the meta device, so that it draws no random numbers
    weight: str  # the name of the constant that an unnamed layer is called after
    tensors: dict[str, Tensor]  # by the layer's own names for them
    call: Call
    nodes: Callable[[Keys], list[Node]]  # the node again, reading the layer's tensors


def reading(node: Node, **arguments: Any) -> Node:
    """The call, with other values for some of its arguments. A text is a value's name."""
    changed = {name: Ref(v) if isinstance(v, str) else v for name, v in arguments.items()}
    return Node.call(node.name, node.op, {**node.attrs, **changed}, node.layer)
