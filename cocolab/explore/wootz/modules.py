"""Cuts a network's graph into modules: stretches that take one tensor and give one.

A residual block cannot be cut, as its shortcut is alive all through it, so it is one module. In a
plain chain every two layers are one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import Graph, Node
from cocolab.graph.operators import WEIGHTED, is_elementwise

_KEEP_CHANNELS = ("batch_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")


@dataclass(frozen=True)
class Inner:
    """A layer whose filters can go without changing the shape of its module's result."""

    weight: str
    by_filter: tuple[str, ...]  # every tensor with a row for each of its filters
    by_channel: tuple[str, ...]  # the weights that read them


@dataclass(frozen=True)
class Module:
    name: str
    start: int  # in the graph's nodes
    stop: int
    source: str
    result: str
    tensors: tuple[str, ...]  # keys of the network's `state_dict`
    inner: tuple[Inner, ...]


def find_modules(graph: Graph, state: Collection[str]) -> list[Module]:
    """Cut a graph into modules. The head, and a lone layer such as a stem, belong to none."""

    def layers(start: int, stop: int) -> list[Node]:
        return [n for n in graph.nodes[start:stop] if n.op in WEIGHTED and n.inputs[1] in state]

    cuts = _cuts(graph, state)
    # What has no layer, such as an activation, goes with what comes before it.
    starts = [a for a, b in pairwise(cuts) if layers(a, b)]
    spans = list(pairwise([*starts, max(cuts)]))
    if spans and len(layers(*spans[-1])) == 1:
        spans.pop()
    modules, lone = [], None
    for start, stop in spans:
        if len(layers(start, stop)) == 1 and lone is None:
            lone = start
            continue
        start = lone if lone is not None and len(layers(start, stop)) == 1 else start
        own, lone = layers(start, stop), None
        read = (name for node in graph.nodes[start:stop] for name in node.inputs)
        tensors = tuple(dict.fromkeys(name for name in read if name in state))
        inner = filter(None, (_inner(graph, layer, cuts[stop], state) for layer in own))
        modules.append(Module(_name(own), start, stop, cuts[start], cuts[stop], tensors, (*inner,)))
    if not modules:
        raise InputError(
            "The network has no module to search over: a residual block, or two convolutions or "
            "linear layers in a row before its head, with one tensor going in and one coming out."
        )
    return modules


def _cuts(graph: Graph, state: Collection[str]) -> dict[int, str]:
    """The positions at which just one value is alive, and no weight is used on both sides."""
    last = {name: n for n, node in enumerate(graph.nodes) for name in node.inputs}
    last |= dict.fromkeys(graph.output_names, len(graph.nodes))
    cuts, alive = {0: graph.inputs[0].name}, {graph.inputs[0].name}
    for position, node in enumerate(graph.nodes, 1):
        alive |= {node.name, *(name for name in node.inputs if name in state)}
        alive = {name for name in alive if last.get(name, 0) >= position}
        if alive == {node.name}:
            cuts[position] = node.name
    return cuts


def _inner(graph: Graph, layer: Node, result: str, state: Collection[str]) -> Inner | None:
    readers, rank = graph.readers(), len(graph.types[layer.name].shape)
    is_linear = layer.op == "linear"
    by_filter, by_channel, carriers = list(layer.inputs[1:]), [], [layer.name]
    for value in carriers:  # it grows as we go
        if value == result or value in graph.output_names:
            return None
        for reader in readers[value]:
            others = [name for name in reader.inputs if name != value]
            is_alike = reader.op in WEIGHTED and (reader.op == "linear") == is_linear
            if is_alike and reader.inputs[0] == value and _is_whole(reader):
                by_channel.append(reader.inputs[1])
            elif reader.name in carriers:  # it reads two of them, as in x * x.sigmoid()
                continue
            elif (reader.op in _KEEP_CHANNELS or is_depthwise(reader, graph.constants)) and (
                rank == 2 or not is_linear
            ):
                by_filter += others
                carriers.append(reader.name)
            elif _is_a_plain_function(graph, reader, [n for n in others if n not in carriers]):
                carriers.append(reader.name)
            else:
                return None
    tensors = [*by_filter, *by_channel]
    if not _is_whole(layer) or not all(n in state and len(readers[n]) == 1 for n in tensors):
        return None
    return Inner(layer.inputs[1], tuple(by_filter), tuple(by_channel))


def is_depthwise(node: Node, constants: Mapping[str, Tensor]) -> bool:
    """Whether it has one filter for each channel, which goes when that channel does."""
    weight = constants.get(node.inputs[1]) if node.op == "conv2d" else None
    return weight is not None and weight.shape[:2] == (node.attrs["groups"], 1) != (1, 1)


def _is_whole(layer: Node) -> bool:
    return layer.attrs.get("groups", 1) == 1


def _is_a_plain_function(graph: Graph, node: Node, others: Sequence[str]) -> bool:
    return is_elementwise(node) and all(graph.types[name].size == 1 for name in others)


def _is_no_op(graph: Graph, node: Node) -> bool:
    """Whether it changes nothing, as dropout in a network that was traced for inference."""
    return node.op == "reshape" and graph.types[node.name] == graph.types[node.inputs[0]]


def without_no_ops(graph: Graph) -> Graph:
    """Remove reshapes that change nothing. They state a shape that narrowing would change."""
    renamed: dict[str, str] = {}
    for node in graph.nodes:
        if _is_no_op(graph, node):
            renamed[node.name] = renamed.get(node.inputs[0], node.inputs[0])
    return graph.rebuilt(graph.nodes, renamed=renamed)


def _name(layers: Sequence[Node]) -> str:
    """Name a module after the torch module around its layers, unless that is a mere list."""
    paths = [layer.inputs[1].split(".")[:-1] for layer in layers]
    shared = list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
    if shared and not paths[0][-1].isdigit():
        return ".".join(parts[0] for parts in shared)
    return " to ".join(".".join(path) for path in (paths[0], paths[-1]))
