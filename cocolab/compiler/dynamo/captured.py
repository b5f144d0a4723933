"""A graph as Dynamo captures it, and the module that it is for one set of weights."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, fx, nn

from cocolab.compiler.dynamo.encoder_layer import encoder_layer
from cocolab.support.torch_private import (
    OPERATORS,
    fused_encoder_layer,
    is_module_state,
    is_wrapped_number,
    pytree,
)


class Role(Enum):
    """What one of the graph's arguments is."""

    INPUT = auto()
    WEIGHT = auto()  # a parameter, a buffer, or another tensor that a module holds
    SIZE = auto()  # one side of an input
    NUMBER = auto()  # any other number that Dynamo left free, such as a layer's eps
    UNUSED = auto()


class Captured:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = module
        self._arguments = module.graph.find_nodes(op="placeholder")
        self._sides: dict[Any, tuple[fx.Node, int]] = {}  # where each free size can be read
        self._places = defaultdict[Role, list[int]](list)
        roles = list(map(_role, self._arguments, examples))
        for node, role in zip(self._arguments, roles, strict=True):
            for axis, side in enumerate(_example(node).shape if role is Role.INPUT else ()):
                if isinstance(side, torch.SymInt):
                    self._sides.setdefault(_formula(side), (node, axis))
        for place, (node, role) in enumerate(zip(self._arguments, roles, strict=True)):
            is_size = role is Role.NUMBER and _formula(_example(node)) in self._sides
            self._places[Role.SIZE if is_size else role].append(place)
        self._is_plain = all(map(_is_plain, examples))

    def picked(self, role: Role, args: Sequence[Any]) -> list[Any]:
        return [args[place] for place in self._places[role]]

    def numbers(self, args: Sequence[Any]) -> list[Any]:
        return [n.item() if isinstance(n, Tensor) else n for n in self.picked(Role.NUMBER, args)]

    @property
    def has_layers(self) -> bool:
        """Whether it has inputs, and a weight that could be a matrix or a convolution's."""
        weights = self.picked(Role.WEIGHT, self._arguments)
        return bool(self._places[Role.INPUT]) and any(_example(w).ndim > 1 for w in weights)

    def obstacle(self) -> str | None:
        """Say why no call of it can go to kernels, if that is so."""
        graph = self.module.graph
        results = (_example(node) for node in graph.output_node().all_input_nodes)
        if any(
            getattr(result, "requires_grad", False) for result in pytree.tree_leaves([*results])
        ):
            return "Its results need gradients. For inference, call it under torch.no_grad()."
        if not self._is_plain:
            return "It takes something other than numbers and ordinary CPU tensors."
        for node in graph.nodes:
            if node.op in ("get_attr", "call_module"):
                return f"It holds {node.target}, which Dynamo did not trace into."
            if "as_strided" in str(node.target):
                return "It calls as_strided, which depends on how a tensor lies in memory."
            if _is_only_for_its_effect(node):
                return f"It calls {node.name} for an effect, which kernels would leave out."
        return None

    def frozen(self, weights: Sequence[Tensor], args: Sequence[Any]) -> nn.Module:
        """A module that holds these weights and the call's numbers, and takes only the inputs."""
        graph, holder = fx.Graph(), nn.Module()
        values: dict[fx.Node, Any] = {}
        for node in self.picked(Role.INPUT, self._arguments):
            values[node] = graph.placeholder(node.name)
        for node, weight in zip(self.picked(Role.WEIGHT, self._arguments), weights, strict=True):
            holder.register_parameter(node.name, nn.Parameter(weight, requires_grad=False))
            values[node] = graph.get_attr(node.name)
        for node in self.picked(Role.SIZE, self._arguments):
            source, axis = self._sides[_formula(_example(node))]
            values[node] = graph.call_method("size", (values[source], axis))
        numbers = zip(self.picked(Role.NUMBER, self._arguments), self.numbers(args), strict=True)
        for node, number in numbers:
            values |= dict.fromkeys(
                node.users if isinstance(_example(node), Tensor) else [node], number
            )
        for node in self.module.graph.nodes:
            if node.op != "placeholder" and node not in values:
                values[node] = graph.node_copy(node, values.__getitem__)
                values[node].meta = {}
                if node.target is fused_encoder_layer:
                    values[node].target = encoder_layer
        return fx.GraphModule(holder, graph).eval()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _formula(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else None


def _role(node: fx.Node, example: Any) -> Role:
    if not node.users:
        return Role.UNUSED
    is_unwrapped = all(user.target == "item" for user in node.users)
    if not isinstance(example, Tensor) or (is_wrapped_number(node) and is_unwrapped):
        return Role.NUMBER
    return Role.WEIGHT if is_module_state(example) else Role.INPUT


def _is_plain(example: Any) -> bool:
    if type(example) in (Tensor, nn.Parameter):
        is_special = example.is_nested or example.is_quantized
        return example.is_cpu and example.layout == torch.strided and not is_special
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_only_for_its_effect(node: fx.Node) -> bool:
    """Whether it asserts something of a tensor, or is an operator that may print, log or send."""
    is_operator = isinstance(node.target, OPERATORS)
    return not node.users and (is_operator or "assert_async" in str(node.target))
