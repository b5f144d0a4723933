"""Whether a batch may be cut up and run in parts."""

import torch

from cocolab.graph import torch_calls
from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, TensorType
from cocolab.graph.operators import OPERATORS


def keeps_samples_apart(whole: Graph, part: Graph) -> bool:
    """Whether running `part` on slices of the batch, and joining the results, is running `whole`.

    Both are freshly bound from one trace. Any doubt means no.
    """
    batch, fewer = (graph.types[graph.inputs[0].name].shape[0] for graph in (whole, part))
    sliced = {source.name for source in whole.inputs} | {node.name for node in whole.nodes}

    def is_sliced(name: str) -> bool:
        large, small = whole.types[name], part.types.get(name)
        if name not in sliced or not isinstance(large, TensorType) or large.shape[:1] != (batch,):
            return False
        return small == TensorType((fewer, *large.shape[1:]), large.dtype)

    def works_by_sample(node: Node, twin: Node) -> bool:
        if node.op != "reshape" and node != twin:
            return False
        rank = len(whole.types[node.name].shape)
        if torch_calls.has_tag(node, torch.Tag.pointwise):
            return all(is_sliced(n) and len(whole.types[n].shape) == rank for n in node.inputs)
        data = 2 if node.op == "add" else 1
        fixed = all(name in whole.constants for name in node.inputs[data:])
        mixes = node.op not in OPERATORS or (node.op == "linear" and rank == 1)
        return not mixes and fixed and all(map(is_sliced, node.inputs[:data]))

    return (
        whole.result == part.result
        and len(whole.nodes) == len(part.nodes)
        and all(map(is_sliced, sliced.union(whole.output_names)))
        and all(map(works_by_sample, whole.nodes, part.nodes))
    )
