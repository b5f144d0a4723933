"""What may be computed before the network runs, and a pass that computes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph.calls import torch_calls
from cocolab.graph.dataflow import AnyGraph, Dataflow
from cocolab.graph.node import Node, TensorType, is_static, leaves_of
from cocolab.graph.operators import is_elementwise, is_random, run_checked, weights_of
from cocolab.graph.operators.elementwise import INTEGERS
from cocolab.graph.sizes import Size

# A result may have this many elements, or as many as the constants that it is made from.
SMALL = 2**14
# On the way there, a result may be this large for a moment.
LARGEST_SCRATCH = 2**24


def is_worth_keeping(elements: int, made_from: float) -> bool:
    return elements <= max(SMALL, made_from)


def can_fold(node: Node) -> bool:
    """Whether a node may be computed early. Quantised weights stay so, and a loop may not end."""
    stays = node.op in (torch_calls.GUARD, "onnx.DequantizeLinear") or "captured" in node.attrs
    return not (stays or is_random(node) or leaves_of(dict(node.attrs), Size))


def fold_constants(graph: AnyGraph, *, weights: bool = True, integers: bool = False) -> AnyGraph:
    """Compute whatever depends on no input, such as a weight times its mask.

    Only a layer's weights may grow, and only if `weights` is set: kernels need those whole.
    With `integers`, so may the arithmetic that makes integers, which kernels cannot always carry.
    """
    may_grow = leading_to_weights(graph) if weights else set()
    may_grow |= _leading_to_integers(graph) if integers else set()
    known, nodes = dict(graph.constants), []
    for node in graph.nodes:
        unpacks = node.op == "onnx.DequantizeLinear" and node.name in may_grow
        if all(name in known for name in node.inputs) and (unpacks or can_fold(node)):
            operands = [known[name] for name in node.inputs]
            room = torch.inf if node.name in may_grow else _elements(operands)
            kind = graph.types.get(node.name)
            if not (isinstance(kind, TensorType) and is_static(kind)) or is_worth_keeping(
                kind.size, room
            ):
                value = run_checked(node, operands)
                if torch_calls.result_is_tensors(value) and is_worth_keeping(
                    _elements([value]), room
                ):
                    known[node.name] = value
        if not isinstance(known.get(node.name), Tensor):  # a list stays until its items are taken
            nodes.append(node)
    return graph.rebuilt(nodes, {n: v for n, v in known.items() if isinstance(v, Tensor)})


def _elements(values: list[Any]) -> int:
    return sum(tensor.numel() for tensor in leaves_of(values, Tensor))


def fixed_names(graph: Dataflow) -> set[str]:
    """Name all that depends on no input."""
    fixed = set(graph.constants)
    fixed.update(node.name for node in graph.nodes if fixed.issuperset(node.inputs))
    return fixed


def leading_to_weights(graph: Dataflow) -> set[str]:
    """Name all that depends on no input, and that a layer reads or that leads to such."""
    fixed = fixed_names(graph)
    names: set[str] = set()
    for node in reversed(graph.nodes):
        is_layer = node.name not in fixed and weights_of(node) is not None
        if is_layer or node.name in names:
            names.update(fixed.intersection(node.inputs))
    return names


def _leading_to_integers(graph: Dataflow) -> set[str]:
    """Name the integers that are computed from no input, and all that leads to them."""
    fixed, names = fixed_names(graph), set[str]()
    for node in reversed(graph.nodes):
        kind = graph.types[node.name]
        is_small = isinstance(kind, TensorType) and kind.is_static and kind.size <= LARGEST_SCRATCH
        is_arithmetic = is_small and kind.dtype in INTEGERS and is_elementwise(node)
        if node.name in names or (is_arithmetic and node.name in fixed):
            names.update((node.name, *node.inputs))
    return names


def scale_and_shift(statistics: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """Write BatchNorm as `x * scale + shift` for each channel, in float64.

    They are the two numbers that torch itself uses. Where the mean is far larger than the spread,
    the product and the shift cancel, and their last bits show in the result.
    """
    dtype = torch.promote_types(statistics[0].dtype, torch.float32)
    gamma, beta, mean, variance = (tensor.to(dtype) for tensor in statistics)
    zeros = torch.zeros_like(mean)
    scale = functional.batch_norm(zeros[None] + 1, zeros, variance, gamma, zeros, eps=eps)
    shift = functional.batch_norm(zeros[None], mean, variance, gamma, beta, eps=eps)
    return scale[0].double(), shift[0].double()
