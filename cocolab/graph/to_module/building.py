"""`as_module`: gives a graph's weights to layers and parameters, and the rest to a program."""

import itertools
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor, nn

from cocolab.graph.graph import Graph
from cocolab.graph.metadata import annotate
from cocolab.graph.node import Node
from cocolab.graph.to_module.blueprint import Blueprint, Call
from cocolab.graph.to_module.constants import learnable, without_lists
from cocolab.graph.to_module.layers import blueprint_of
from cocolab.graph.to_module.module import GraphModule, build_of
from cocolab.graph.to_module.program import Program
from cocolab.graph.to_module.recurrent import Reordered, recurrent_blueprint
from cocolab.graph.to_module.tree import Tree
from cocolab.support.torch_private import ConvNd

# Marks a `state_dict` key while the graph's own constants, which may be namesakes, are still there.
_HELD = "%held:"


def as_module(graph: Graph) -> GraphModule:
    """A module in eval mode that gives the graph's bits, with its own copy of the weights."""
    graph = graph.general
    if not all(source.name in graph.types for source in graph.inputs):
        graph = graph.bind()
    with torch.inference_mode(False):  # tensors that are made in that mode cannot be trained
        return annotate(_Builder(graph).module().eval(), graph.metadata)


class _Builder:
    def __init__(self, graph: Graph) -> None:
        graph, self.lists = without_lists(graph)
        self.graph, self.root = graph, GraphModule()
        reordered: Reordered = {}
        self.blueprints: dict[str, tuple[str, Blueprint]] = {}  # each with its layer's name
        for node in graph.nodes:
            if found := blueprint_of(node, graph) or recurrent_blueprint(node, graph, reordered):
                self.blueprints[node.name] = self._name_of(node, found), found
        self.tree = Tree(self.root, (name for name, _ in self.blueprints.values()))
        self.parameters: dict[Hashable, nn.Parameter] = {}  # by the memory that they copy
        self.paths: dict[Hashable, str] = {}
        self.state: dict[str, Tensor] = {}
        self.calls: dict[str, tuple[str, Call]] = {}

    def module(self) -> GraphModule:
        nodes = [new for node in self.graph.nodes for new in self._with_its_layer(node)]
        read = itertools.chain(self.graph.output_names, *(node.inputs for node in nodes))
        loose = [name for name in dict.fromkeys(read) if name in self.graph.constants]
        weights, keys, flips = learnable(self.graph), {}, []
        for name in loose:
            tensor = self.graph.constants[name]
            if self._is_transposed_weight(tensor):
                keys[name] = f"%{name}:transposed"
                source = _HELD + self._key_of(self.parameters[_memory_of(tensor.T)])
                flips.append(Node(keys[name], "transpose", (source,), {"order": (1, 0)}))
            else:
                keys[name] = self._add_tensor(name, tensor, name in weights)
        keys |= {_HELD + key: key for key in self.state}
        graph = replace(self.graph, constants={}, traced=None, rewrites=())
        graph = graph.rebuilt([*flips, *nodes], self.state | self.lists, keys)
        calls = {name: (path, call.reading(keys)) for name, (path, call) in self.calls.items()}
        self.root.program = Program(graph, self.lists, calls, build_of(self.root))
        return self.root

    def _name_of(self, node: Node, blueprint: Blueprint) -> str:
        weight = blueprint.weight.partition("~")[0]
        if not node.layer or self.graph.opset is not None:
            return node.layer or weight
        # A torch module such as attention calls several layers, with the weights of its parts.
        is_product = isinstance(blueprint.layer, nn.Linear | ConvNd)
        is_a_part = is_product and weight.startswith(f"{node.layer}.")
        return weight.removesuffix(".weight") if is_a_part else node.layer

    def _with_its_layer(self, node: Node) -> list[Node]:
        """Add the node's layer, if it has one, and give the nodes that read its tensors."""
        if node.name not in self.blueprints:
            return [node]
        name, blueprint = self.blueprints[node.name]
        layer, tensors = blueprint.layer, blueprint.tensors
        if any(map(self._is_transposed_weight, tensors.values())):
            return [node]
        identity = name, repr(build_of(layer)), *map(_memory_of, tensors.values())
        if identity not in self.paths:  # or else it is one layer that is called again
            path = self.paths[identity] = self.tree.add_layer(name, layer)
            for role, tensor in tensors.items():
                # Exporters merge equal tensors, but each BatchNorm gathers its own statistics.
                is_weight = isinstance(getattr(layer, role), nn.Parameter)
                setattr(layer, role, self._parameter(tensor) if is_weight else _copy(tensor))
                self.state[f"{path}.{role}"] = getattr(layer, role)
            if hasattr(layer, "num_batches_tracked"):
                layer.num_batches_tracked = torch.tensor(0)
        path = self.paths[identity]
        self.calls[node.name] = path, blueprint.call
        *before, last = blueprint.nodes({role: f"{_HELD}{path}.{role}" for role in tensors})
        return [*before, replace(last, layer=name)]

    def _add_tensor(self, name: str, tensor: Tensor, is_weight: bool) -> str:
        shared = self.parameters.get(_memory_of(tensor))
        if shared is not None and (self.graph.opset is not None or self.state.get(name) is shared):
            return self._key_of(shared)
        copy = self._parameter(tensor) if is_weight or shared is not None else _copy(tensor)
        key = self.tree.add_tensor(name, copy)
        self.state[key] = copy
        return key

    def _parameter(self, tensor: Tensor) -> nn.Parameter:
        memory = _memory_of(tensor)
        if memory not in self.parameters:
            self.parameters[memory] = nn.Parameter(_copy(tensor))
        return self.parameters[memory]

    def _key_of(self, parameter: nn.Parameter) -> str:
        return next(key for key, tensor in self.state.items() if tensor is parameter)

    def _is_transposed_weight(self, tensor: Tensor) -> bool:
        """Whether the tensor is the transpose of a parameter.

        As in a tied autoencoder. It has to be computed from the other, to stay tied.
        """
        is_new = tensor.ndim == 2 and _memory_of(tensor) not in self.parameters
        return is_new and _memory_of(tensor.T) in self.parameters


def _memory_of(tensor: Tensor) -> Hashable:
    """Return a key for the tensor's memory.

    Rules copy no weight that they only rename or transpose, so this shows what is shared.
    """
    if 0 in tensor.stride():  # a number that was spread out, such as a bias of zeros
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its order in memory, which the last bit of a product depends on."""
    return tensor.detach().clone()
