"""Nodes that are ONNX operators, such as `onnx.Resize`, run by torch.

Their `attrs` are named as in the operator's schema at `attrs["opset"]`. Nothing here needs the
`onnx` package, so a saved network runs without it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.calls import torch_calls
from cocolab.graph.calls.references.dtypes import DTYPES
from cocolab.graph.calls.references.registry import REFERENCES
from cocolab.graph.calls.references.work import MULTIPLY_ADDS, Operands
from cocolab.graph.node import Body, Node, Ref, TensorType

__all__ = ["DTYPES", "PREFIX", "RANDOM", "REFERENCES", "flops", "is_random", "run"]

PREFIX = "onnx."
RANDOM = {
    "onnx.Bernoulli",
    "onnx.Dropout",  # when its `training_mode` is true
    "onnx.Multinomial",
    "onnx.RandomNormal",
    "onnx.RandomNormalLike",
    "onnx.RandomUniform",
    "onnx.RandomUniformLike",
}
# What torch and Python raise for values of a shape, range or kind that an operator cannot take.
_MISFITS = (RuntimeError, ValueError, IndexError, ArithmeticError, TypeError, AttributeError)


def is_random(node: Node) -> bool:
    """Whether the node, or one in its bodies, may give another result each time."""
    bodies = (value for value in node.attrs.values() if isinstance(value, Body))
    return node.op in RANDOM or any(is_random(inner) for body in bodies for inner in body.nodes)


def run(node: Node, values: Sequence[Any]) -> Any:
    """The node's result: a tensor, or a list if it has several outputs or gives a sequence."""
    reference = REFERENCES.get(node.op.removeprefix(PREFIX))
    if reference is None:
        raise InputError(f"The operator {node.op!r} is not supported.")
    known = dict(zip(node.inputs, values, strict=True))
    captured = {name: known[ref.name] for name, ref in node.attrs.get("captured", {}).items()}

    def argument(value: Any) -> Any:
        if isinstance(value, Ref):
            return known[value.name]
        if isinstance(value, list):
            return [argument(item) for item in value]
        return partial(_run_body, value, captured) if isinstance(value, Body) else value

    try:
        result = reference({name: argument(value) for name, value in node.attrs.items()})
    except _MISFITS as error:
        given = ", ".join(str(TensorType.of(x)) for x in values if isinstance(x, Tensor))
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"Node {node.label!r} ({reference.op_type}) cannot take {given or 'that'}: {reason}."
        ) from error
    if not isinstance(result, tuple):
        return result
    count = node.attrs["outputs"]
    return result[0] if count == 1 else list(result[:count])


def _run_body(body: Body, captured: Mapping[str, Any], *inputs: Any) -> list[Any]:
    values = {**captured, **dict(zip(body.inputs, inputs, strict=True))}
    for node in body.nodes:
        given = [values[name] for name in node.inputs]
        is_onnx = node.op.startswith(PREFIX)  # or else it takes one of several outputs
        values[node.name] = (run if is_onnx else torch_calls.run)(node, given)
    return [values[name] for name in body.outputs]


def flops(node: Node, types: Mapping[str, Any], constants: Mapping[str, Tensor]) -> int:
    """2 x the multiply-adds, if the node is a convolution or holds matrix products."""
    count = MULTIPLY_ADDS.get(node.op.removeprefix(PREFIX))
    given = [types.get(name) for name in node.inputs]
    if count is None or not all(isinstance(x, TensorType) and x.size for x in given):
        return 0
    return 2 * count(Operands(node, types, constants))
