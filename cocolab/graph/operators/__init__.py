"""cocolab's own operators, and what any node does, be it one of them or a call.

Generated code checks no bounds, so a shape rule refuses everything that a kernel could not take.
Any other node is a call of a torch operator or of an ONNX one (`graph.calls`).
"""

from collections.abc import Sequence
from typing import Any

import torch

from cocolab.errors import InputError
from cocolab.graph.calls import onnx_calls, torch_calls
from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Node, TensorType, is_static
from cocolab.graph.operators.base import Operator, broadcast_shapes
from cocolab.graph.operators.elementwise import ELEMENTWISE
from cocolab.graph.operators.fused import Fused
from cocolab.graph.operators.layers import LAYERS, UNBOUNDED, WEIGHTED, weighted_inputs, windows_of
from cocolab.graph.operators.legalised import LEGALISED, unwrapped
from cocolab.graph.operators.movement import MOVEMENT
from cocolab.graph.operators.reductions import REDUCTIONS
from cocolab.graph.operators.sequences import SEQUENCES
from cocolab.graph.operators.weights import WEIGHTS_OF_CALLS, Weights

__all__ = [
    "ELEMENTWISE",
    "OPERATORS",
    "RUN_ERRORS",
    "UNBOUNDED",
    "WEIGHTED",
    "UnforeseenShape",
    "broadcast_shapes",
    "epilogue_of",
    "is_elementwise",
    "is_random",
    "node_flops",
    "result_type",
    "run_checked",
    "run_node",
    "suits_a_kernel",
    "unwrapped",
    "weight_of",
    "weighted_inputs",
    "weights_of",
    "windows_of",
]

OPERATORS: dict[str, Operator] = {
    **LAYERS,
    **ELEMENTWISE,
    **MOVEMENT,
    **SEQUENCES,
    **LEGALISED,
    **REDUCTIONS,
}
RUN_ERRORS = (RuntimeError, IndexError, TypeError, ValueError, ArithmeticError)

_ELEMENTWISE_IN_ONNX = frozenset(
    f"onnx.{name}"
    for name in """Acos Acosh Asin Asinh Atan Atanh Celu Cosh Div Elu Gelu GreaterOrEqual
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu LessOrEqual Max Mean Min Mish Mod Pow Round Selu
    Shrink Sign Sinh Softplus Softsign Sum Swish Tan ThresholdedRelu Xor""".split()  # noqa: SIM905
)
# torch does not tag these, as it defines them through other operators.
_ELEMENTWISE_IN_TORCH = ("gelu", "silu", "mish", "hardswish", "hardsigmoid", "leaky_relu", "elu")


class UnforeseenShape(InputError):
    """A result's shape is not the one that the rest of the graph was simplified for."""


def run_node(node: Node, values: Sequence[Any]) -> Any:
    """Compute the node's result with torch, from its inputs' values."""
    if torch.is_autocast_enabled("cpu"):  # the caller's setting would change the result's type
        with torch.autocast("cpu", enabled=False):
            return run_node(node, values)
    node = unwrapped(node)
    if node.op in OPERATORS:
        return OPERATORS[node.op].run(node, *values)
    return (onnx_calls if node.op.startswith("onnx.") else torch_calls).run(node, values)


OPERATORS["loop"] = OPERATORS["move"] = Fused(run_node)


def run_checked(node: Node, values: Sequence[Any], expected: Any = None) -> Any:
    """Run a node for inference. A failure names the layer, as does a wrongly foreseen shape."""
    node = unwrapped(node)
    try:
        with torch.no_grad():
            result = run_node(node, values)
    except RUN_ERRORS as error:
        raise InputError(f"Layer {node.label!r} ({node.op}) cannot run: {error}") from error
    foreseen = isinstance(expected, TensorType) and expected.is_static
    if foreseen and node.op.startswith("onnx.") and TensorType.of(result) != expected:
        raise UnforeseenShape(
            f"Layer {node.label!r} ({node.op}) gives {TensorType.of(result)}, but by ONNX's "
            f"rule for its shape it should give {expected}."
        )
    return result


def result_type(node: Node, types: Sequence[TensorType]) -> TensorType:
    """Return the type that one of cocolab's operators gives."""
    operator = OPERATORS[node.op]
    try:
        shape = operator.shape(node, *(given.shape for given in types))
        return TensorType(shape, operator.dtype(node, *(given.dtype for given in types)))
    except InputError as error:
        given = types[0] if types else "no input"
        raise InputError(f"Layer {node.label!r} cannot take {given}: {error}.") from None


def suits_a_kernel(kind: Any) -> bool:
    return isinstance(kind, TensorType) and kind.dtype == torch.float32 and 0 not in kind.shape


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result depends only on that element of each input."""
    node = unwrapped(node)
    if node.op in OPERATORS:
        return OPERATORS[node.op].is_elementwise
    if node.op.startswith("onnx."):
        return node.op in _ELEMENTWISE_IN_ONNX
    named = node.op.split(".")[1] in _ELEMENTWISE_IN_TORCH
    return (named or torch_calls.has_tag(node, torch.Tag.pointwise)) and not is_random(node)


def is_random(node: Node) -> bool:
    """Whether two runs on the same inputs may differ."""
    if node.op in OPERATORS:
        return False
    if node.op.startswith("onnx."):
        return onnx_calls.is_random(node)
    is_idle = node.attrs.get("dropout_p") == 0 or node.attrs.get("train") is False
    return not is_idle and torch_calls.has_tag(node, torch.Tag.nondeterministic_seeded)


def node_flops(graph: Dataflow, node: Node) -> int:
    """Count 2 x the multiply-adds of a convolution or matrix product, zero weights left out.

    Work whose amount depends on the data is not counted.
    """
    types, operator = graph.types, OPERATORS.get(node.op)
    if not all(is_static(types[name]) for name in node.inputs):
        return 0
    if operator is None:
        calls = onnx_calls if node.op.startswith("onnx.") else torch_calls
        result = types[node.name] if is_static(types[node.name]) else None
        known = {name: types[name] for name in node.inputs} | {node.name: result}
        return calls.flops(node, known, graph.constants)
    if not types[node.name].size:
        return 0
    # A legalised node may do more than the call did, and then holds the count of that.
    return node.attrs.get("flops") or operator.flops(graph, node)


def epilogue_of(node: Node) -> tuple[str, ...]:
    """List what fusion may add to the node."""
    return OPERATORS[node.op].epilogue if node.op in OPERATORS else ()


def weights_of(node: Node) -> Weights | None:
    """Say where a layer has its weights. Any other node gives None."""
    if node.op in OPERATORS:
        return OPERATORS[node.op].weights
    return WEIGHTS_OF_CALLS.get(".".join(node.op.split(".")[:2]))


def weight_of(graph: Dataflow, node: Node) -> str | None:
    """Name the constant that a convolution or a product multiplies by, bound or not."""
    weights = weights_of(node)
    names = weights.names_in(node) if weights and weights.may_be_sparse else []
    return next((name for name in names if name in graph.constants), None)
