"""Passes that do at compile time what need not be done at run time."""

from dataclasses import replace

import torch
from torch import Tensor

from cocolab.graph import torch_calls
from cocolab.graph.graph import GUARD, Graph
from cocolab.graph.node import Node
from cocolab.graph.operators import WEIGHTED, run_node


def fold_constants(graph: Graph) -> Graph:
    """Compute whatever depends on no input, such as a weight times its mask."""
    known, nodes = dict(graph.constants), []
    for node in graph.nodes:
        random = torch_calls.has_tag(node, torch.Tag.nondeterministic_seeded)
        if not random and node.op != GUARD and all(name in known for name in node.inputs):
            value = run_node(node, [known[name] for name in node.inputs])
            if torch_calls.result_is_tensors(value):
                known[node.name] = value
        if not isinstance(known.get(node.name), Tensor):  # a list stays until its items are taken
            nodes.append(node)
    return graph.rebuilt(nodes, {n: v for n, v in known.items() if isinstance(v, Tensor)})


def drop_identities(graph: Graph) -> Graph:
    """Remove reshapes and adaptive pools that change nothing. Dropout is among the reshapes."""
    renamed: dict[str, str] = {}
    for node in graph.nodes:
        if node.op in ("reshape", "adaptive_avg_pool2d"):
            (source,) = node.inputs
            if graph.types[source] == graph.types[node.name]:
                renamed[node.name] = renamed.get(source, source)
    return graph.rebuilt(graph.nodes, renamed=renamed)


def scale_and_shift(graph: Graph, norm: Node) -> tuple[Tensor, Tensor]:
    """BatchNorm as `x * scale + shift` for each channel, in float64."""
    gamma, beta, mean, variance = (graph.constants[name].double() for name in norm.inputs[1:])
    scale = gamma / (variance + norm.attrs["eps"]).sqrt()
    return scale, beta - mean * scale


def fold_batch_norm(graph: Graph) -> Graph:
    """Move each BatchNorm into the layer that feeds it alone. Zero weights stay zero."""
    readers, outputs = graph.readers(), graph.output_names
    nodes = {node.name: node for node in graph.nodes}
    constants, renamed = {}, {}
    for norm in graph.nodes:
        layer = nodes.get(norm.inputs[0]) if norm.op == "batch_norm" else None
        if layer is None or layer.op not in WEIGHTED:
            continue
        alone = len(readers[layer.name]) == 1 and layer.name not in outputs
        fixed = all(name in graph.constants for name in layer.inputs[1:] + norm.inputs[1:])
        same_axis = layer.op == "conv2d" or len(graph.types[layer.name].shape) == 2
        if not (alone and fixed and same_axis):
            continue
        scale, shift = scale_and_shift(graph, norm)
        if not scale.float().isfinite().all():
            continue
        weight, *bias = (graph.constants[name] for name in layer.inputs[1:])
        # Under new names, because another layer may share the old weight.
        names = f"{layer.name}.weight", f"{layer.name}.bias"
        constants[names[0]] = weight * scale.float().view(-1, *[1] * (weight.ndim - 1))
        constants[names[1]] = (shift + bias[0] * scale if bias else shift).float()
        nodes[layer.name] = replace(layer, inputs=(layer.inputs[0], *names))
        renamed[norm.name] = layer.name
    return graph.rebuilt(nodes.values(), constants, renamed)
