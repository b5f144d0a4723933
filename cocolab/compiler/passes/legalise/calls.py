"""Says some calls in terms of operators that have kernels, for the compiler's use alone."""

from collections.abc import Callable
from dataclasses import replace

import torch

from cocolab.compiler.passes.legalise.conv_transpose import TRANSPOSED, Respelling, as_convolution
from cocolab.compiler.passes.legalise.data_movement import numbers_of
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.operators import suits_a_kernel
from cocolab.graph.operators.movement import WHOLE

# What each calls its axis or axes.
SPLITS = {
    "aten.chunk.default": "dim",
    "aten.split.Tensor": "dim",
    "aten.split_with_sizes.default": "dim",
    "onnx.Split": "axis",
}
# What each calls its picture, scale, shift and epsilon.
_INSTANCE_NORMS = {
    "aten.instance_norm.default": ("input", "weight", "bias", "eps"),
    "onnx.InstanceNormalization": ("input", "scale", "B", "epsilon"),
}
_MEANS = {"aten.mean.dim": "dim", "onnx.ReduceMean": "axes"}


def respell(graph: Graph, accepts: Callable[[Graph, Node], object]) -> Graph:
    """A mean or a split that no convolution leads to is left alone, as it never meets tiles."""
    makers, nodes = {node.name: node for node in graph.nodes}, []
    downstream: set[str] = set()
    for node in graph.nodes:
        if node.op in ("conv2d", *TRANSPOSED) or not downstream.isdisjoint(node.inputs):
            downstream.add(node.name)
        new = None
        if node.op in TRANSPOSED:
            new = as_convolution(graph, node)
        elif is_instance_norm(graph, node):
            new = _as_instance_norm(graph, node)
        elif node.name in downstream and is_mean_of_planes(graph, node):
            new = _as_pool(graph, node)
        elif node.name in downstream and node.op == "operator.getitem":
            new = _as_slice(graph, node, makers[node.inputs[0]])
        if new and accepts(_knowing(graph, new), new.nodes[0]):
            graph = _knowing(graph, new)
            nodes += new.nodes
        else:
            nodes.append(node)
    return graph.rebuilt(nodes)


def is_mean_of_planes(graph: Graph, node: Node) -> bool:
    if node.op not in _MEANS or not all(name in graph.constants for name in node.inputs[1:]):
        return False
    axes = sorted(axis % 4 for axis in numbers_of(graph, node, _MEANS[node.op]))
    return _reads_a_picture(graph, node) and axes == [2, 3] and not node.attrs.get("dtype")


def is_split_of_channels(graph: Graph, node: Node) -> bool:
    if node.op not in SPLITS or not isinstance(parts := graph.types[node.name], list | tuple):
        return False
    are_known = all(isinstance(part, TensorType) and part.is_static for part in parts)
    return are_known and _reads_a_picture(graph, node) and node.attrs[SPLITS[node.op]] % 4 == 1


def is_instance_norm(graph: Graph, node: Node) -> bool:
    """With fixed weights, and no running statistics to use or to keep."""
    if node.op not in _INSTANCE_NORMS or node.attrs.get("running_mean") is not None:
        return False
    weights = [graph.constants.get(name) for name in node.inputs[1:]]
    are_fixed = all(weight is not None and weight.dtype == torch.float32 for weight in weights)
    return are_fixed and _reads_a_picture(graph, node)


def _reads_a_picture(graph: Graph, node: Node) -> bool:
    kind = graph.types[node.inputs[0]]
    return suits_a_kernel(kind) and kind.is_static and len(kind.shape) == 4


def _as_instance_norm(graph: Graph, node: Node) -> Respelling:
    x, scale, shift, epsilon = (node.attrs[name] for name in _INSTANCE_NORMS[node.op])
    channels = graph.types[x.name].shape[1]
    affine = {
        f"{node.name}.scale": graph.constants[scale.name] if scale else torch.ones(channels),
        f"{node.name}.shift": graph.constants[shift.name] if shift else torch.zeros(channels),
    }
    norm = Node(node.name, "instance_norm", (x.name, *affine), {"eps": epsilon}, node.layer)
    return Respelling([norm], {name: tensor.float() for name, tensor in affine.items()}, {})


def _as_pool(graph: Graph, node: Node) -> Respelling:
    name, planes = f"{node.name}.pooled", graph.types[node.inputs[0]].shape[:2]
    pool = Node(name, "adaptive_avg_pool2d", node.inputs[:1], {"size": (1, 1)}, node.layer)
    flat = Node(node.name, "reshape", (name,), {"shape": graph.types[node.name].shape}, node.layer)
    return Respelling([pool, flat], {}, {name: TensorType((*planes, 1, 1))})


def _as_slice(graph: Graph, item: Node, split: Node) -> Respelling | None:
    if not is_split_of_channels(graph, split):
        return None
    start = sum(part.shape[1] for part in graph.types[split.name][: item.attrs["args"][1]])
    index = (WHOLE, (start, start + graph.types[item.name].shape[1], 1), WHOLE, WHOLE)
    part = Node(item.name, "slice", split.inputs[:1], {"index": index}, split.layer)
    return Respelling([part], {}, {})


def _knowing(graph: Graph, new: Respelling) -> Graph:
    weights = {name: TensorType.of(tensor) for name, tensor in new.constants.items()}
    return replace(
        graph, constants=graph.constants | new.constants, types=graph.types | new.types | weights
    )
