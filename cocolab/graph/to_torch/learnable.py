"""Tells a graph's weights from its other constants, which no optimiser should touch."""

import torch

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, refs_in

# Arguments that hold floats, but say how an operator works or what it has measured.
_SETTINGS = frozenset(
    """scales roi mean var input_mean input_var running_mean running_var attn_mask values min max
    x_scale w_scale y_scale a_scale b_scale boundaries cos_cache sin_cache""".split()  # noqa: SIM905
)


def learnable(graph: Graph) -> set[str]:
    """The constants of several finite floats that are used as data."""
    data = set(graph.output_names)
    for node in reversed(graph.nodes):
        if node.name in data:
            data.update(_data_of(node))
    return {
        name
        for name, tensor in graph.constants.items()
        if name in data
        and tensor.dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)
        and tensor.numel() > 1
        and tensor.isfinite().all()
    }


def _data_of(node: Node) -> tuple[str, ...]:
    if node.op == "cast" and not node.attrs["dtype"].is_floating_point:
        return ()
    if node.op == "batch_norm":
        return node.inputs[:3]
    if "." not in node.op:
        return node.inputs
    return refs_in([value for name, value in node.attrs.items() if name not in _SETTINGS])
