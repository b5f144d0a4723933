"""Tells a graph's weights from its other constants, which no optimiser should touch."""

import torch
from torch import Tensor

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, Ref, refs_in
from cocolab.graph.to_module.blueprint import reading

# Arguments that hold floats, but say how an operator works or what it has measured.
_SETTINGS = frozenset(
    """scales roi mean var input_mean input_var running_mean running_var attn_mask values min max
    x_scale w_scale y_scale a_scale b_scale boundaries cos_cache sin_cache initial_h
    initial_c hx""".split()  # noqa: SIM905
)
_MASKING = 1e4  # a mask subtracts this much or more, and a weight is far smaller
# Arguments of ONNX operators that are read as lists of numbers.
_LISTS = ("axes", "pads", "scales", "sizes", "split", "starts", "ends", "steps", "shape", "repeats")


def without_lists(graph: Graph) -> tuple[Graph, dict[str, Tensor]]:
    """Takes out the constants that are only lists of numbers, such as the axes of a mean.

    They are part of the program. As buffers, torch.export would hide their values from it.
    """
    nodes, lists = [], {}
    for node in graph.nodes:
        takes_lists = node.op.startswith("onnx.") and node.op != "onnx.SplitToSequence"
        renamed = {}
        for argument in _LISTS if takes_lists else ():
            ref = node.attrs.get(argument)
            if isinstance(ref, Ref) and ref.name in graph.constants:
                renamed[argument] = f"{ref.name}:list"
                lists[renamed[argument]] = graph.constants[ref.name].clone()
        nodes.append(reading(node, **renamed) if renamed else node)
    return graph.rebuilt(nodes), lists


def learnable(graph: Graph) -> set[str]:
    """The constants of several floats that are used as data, and are no attention mask."""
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
        and tensor.abs().max() < _MASKING
    }


def _data_of(node: Node) -> tuple[str, ...]:
    if node.op == "cast" and not node.attrs["dtype"].is_floating_point:
        return ()
    if node.op == "batch_norm":
        return node.inputs[:3]
    if "." not in node.op:
        return node.inputs
    return refs_in([value for name, value in node.attrs.items() if name not in _SETTINGS])
