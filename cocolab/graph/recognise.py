"""Turns calls into torch into cocolab's own operators, where every attribute is understood."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cocolab.errors import InputError
from cocolab.graph import torch_calls
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.windows import Pair


class Call:
    """A call whose inputs are all float32 tensors of known shape."""

    def __init__(self, node: Node, types: Mapping[str, Any]) -> None:
        self.node, self.types = node, types

    def __getitem__(self, argument: str) -> Any:
        return self.node.attrs.get(argument)

    def shape(self, argument: str) -> tuple[int, ...] | None:
        ref = self[argument]
        return self.types[ref.name].shape if isinstance(ref, Ref) else None

    def rank(self, argument: str) -> int:
        return len(self.shape(argument) or ())

    def pair(self, argument: str) -> Pair:
        value = self[argument]
        values = list(value) if isinstance(value, Sequence) else [value]
        if len(values) not in (1, 2) or any(type(number) is not int for number in values):
            raise InputError(f"Layer {self.node.label!r} has a {argument} of {value!r}.")
        return values[0], values[-1]

    def becomes(self, op: str, *arguments: str, **attrs: Any) -> Node:
        inputs = tuple(self[name].name for name in arguments if self[name] is not None)
        return Node(self.node.name, op, inputs, attrs, self.node.layer)


def recognise(node: Node, types: Mapping[str, Any]) -> Node:
    """The node as one of cocolab's operators, or as it was."""
    rule = _RULES.get(node.op.removeprefix("aten.").partition(".")[0])
    given = [types[name] for name in node.inputs]
    if rule in (_convolution, _linear) and len({t.dtype for t in given if t}) > 1:
        raise InputError(
            f"Layer {node.label!r} has weights of {given[1]}, but is given {given[0]}. "
            "Convert the input, or the network, to the other's type."
        )
    plain = all(isinstance(t, TensorType) and t.dtype == torch.float32 and t.size for t in given)
    if rule is None or not node.op.startswith("aten.") or not plain:
        return node
    return rule(Call(node, types)) or node


def _convolution(call: Call) -> Node | None:
    weight = call.shape("weight")
    if weight is None or len(weight) != 4 or call.rank("input") != 4 or call["transposed"]:
        return None
    dilation = call.pair("dilation")
    if call["padding"] == "same":
        rows, cols = (step * (taps - 1) for step, taps in zip(dilation, weight[2:], strict=True))
        padding = (rows // 2, cols // 2, rows - rows // 2, cols - cols // 2)
    else:
        padding = (0, 0, 0, 0) if call["padding"] == "valid" else call.pair("padding") * 2
    geometry = {"stride": call.pair("stride"), "padding": padding, "dilation": dilation}
    return call.becomes("conv2d", "input", "weight", "bias", groups=call["groups"], **geometry)


def _linear(call: Call) -> Node | None:
    weight = call.shape("weight") or ()
    if len(weight) != 2 or not call.rank("input") or call.shape("bias") not in (None, weight[:1]):
        return None
    return call.becomes("linear", "input", "weight", "bias")


def _batch_norm(call: Call) -> Node | None:
    arguments = ("input", "weight", "bias", "running_mean", "running_var")
    if call["training"] or any(call[name] is None for name in arguments):
        return None
    return call.becomes("batch_norm", *arguments, eps=float(call["eps"]))


def _clamp(low_name: str, high_name: str) -> Callable[[Call], Node | None]:
    def rule(call: Call) -> Node | None:
        low = -math.inf if call[low_name] is None else call[low_name]
        high = math.inf if call[high_name] is None else call[high_name]
        if not (isinstance(low, int | float) and isinstance(high, int | float) and low <= high):
            return None
        return call.becomes("clamp", "self", clamp=(float(low), float(high)))

    return rule


def _add(call: Call) -> Node | None:
    if call["alpha"] != 1 or not call.rank("self") or call.shape("self") != call.shape("other"):
        return None
    return call.becomes("add", "self", "other")


def _pool(call: Call, op: str, **attrs: Any) -> Node | None:
    if call.rank("self") != 4:
        return None
    taps = call.pair("kernel_size")
    stride = call.pair("stride") if call["stride"] else taps
    geometry = {"taps": taps, "stride": stride, "padding": call.pair("padding") * 2}
    return call.becomes(op, "self", ceil_mode=bool(call["ceil_mode"]), **geometry, **attrs)


def _average_pool(call: Call) -> Node | None:
    if call["divisor_override"] is not None:
        return None
    return _pool(call, "avg_pool2d", dilation=(1, 1), count_padding=bool(call["count_include_pad"]))


def _adaptive_pool(call: Call) -> Node | None:
    size = call.pair("output_size")
    if call.rank("self") != 4 or min(size) < 1:
        return None
    return call.becomes("adaptive_avg_pool2d", "self", size=size)


def _reshape(call: Call) -> Node | None:
    if len(call.node.inputs) != 1 or call["train"]:
        return None
    (source,) = call.node.inputs
    result = torch_calls.result_type(call.node, [call.types[source]])
    if not isinstance(result, TensorType) or result.dtype != torch.float32:
        return None
    return Node(call.node.name, "reshape", (source,), {"shape": result.shape}, call.node.layer)


_KEEP_THEIR_VALUES = """reshape flatten unflatten squeeze unsqueeze alias clone contiguous detach
    to _to_copy dropout feature_dropout alpha_dropout feature_alpha_dropout"""

_RULES: dict[str, Callable[[Call], Node | None]] = {
    "conv2d": _convolution,
    "convolution": _convolution,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "relu": lambda call: call.becomes("clamp", "self", clamp=(0.0, math.inf)),
    "relu6": lambda call: call.becomes("clamp", "self", clamp=(0.0, 6.0)),
    "hardtanh": _clamp("min_val", "max_val"),
    "clamp": _clamp("min", "max"),
    "add": _add,
    "max_pool2d": lambda call: _pool(call, "max_pool2d", dilation=call.pair("dilation")),
    "avg_pool2d": _average_pool,
    "adaptive_avg_pool2d": _adaptive_pool,
    **dict.fromkeys(_KEEP_THEIR_VALUES.split(), _reshape),
}
