"""Recognises the element-wise calls that a loop has a function for."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from cocolab.compiler.formulas import fits_a_loop
from cocolab.compiler.passes.editor import Editor
from cocolab.graph import Graph, Node, Ref
from cocolab.graph.operators.legalised import wrapped

_PRELU = "aten.prelu.default"  # its slopes lie along the channels, and do not broadcast
_OF_ONE_TENSOR = "gelu silu hardswish rsqrt mish log_sigmoid expm1 log1p round sign"
_OF_TWO_TENSORS = "maximum minimum floor_divide logical_and logical_or logical_xor"
_SELU = 1.6732632423543772, 1.0507009873554805  # its alpha and its scale
# For each call: the function, and its arguments, by their names in the call or as numbers.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    **{f"aten.{name}.default": (name, "self") for name in _OF_ONE_TENSOR.split()},
    **{
        f"aten.{name}.{overload}": (name, "self", "other")
        for name in ("le", "ge", "ne")
        for overload in ("Tensor", "Scalar")
    },
    "aten.hardsigmoid.default": ("hardsigmoid", "self", 1 / 6, 0.5),
    "aten.leaky_relu.default": ("leaky_relu", "self", "negative_slope"),
    "aten.softplus.default": ("softplus", "self", "beta", "threshold"),
    "aten.elu.default": ("elu", "self", "alpha", "scale", "input_scale"),
    "aten.selu.default": ("elu", "self", *_SELU, 1),
    "aten.celu.default": ("celu", "self", "alpha"),
    "aten.pow.Scalar": ("pow", "self", "exponent"),
    "aten.pow.Tensor_Tensor": ("pow", "self", "exponent"),
    "aten.masked_fill.Scalar": ("where", "mask", "value", "self"),
    "aten.masked_fill.Tensor": ("where", "mask", "value", "self"),
    _PRELU: ("leaky_relu", "self", "weight"),
    "onnx.Celu": ("celu", "X", "alpha"),
    "onnx.Elu": ("elu", "X", "alpha", 1, 1),
    "onnx.Gelu": ("gelu", "X"),
    "onnx.GreaterOrEqual": ("ge", "A", "B"),
    "onnx.HardSigmoid": ("hardsigmoid", "X", "alpha", "beta"),
    "onnx.HardSwish": ("hardswish", "X"),
    "onnx.LeakyRelu": ("leaky_relu", "X", "alpha"),
    "onnx.LessOrEqual": ("le", "A", "B"),
    "onnx.Mish": ("mish", "X"),
    "onnx.Pow": ("pow", "X", "Y"),
    "onnx.PRelu": ("leaky_below_zero", "X", "slope"),
    "onnx.Round": ("round", "X"),
    "onnx.Selu": ("elu", "X", "alpha", "gamma", 1),
    "onnx.Softplus": ("softplus", "X", 1, 20),
    "onnx.Softsign": ("softsign", "input"),
}
_DEFAULTS = {
    "negative_slope": 0.01,
    "beta": 1,
    "threshold": 20,
    "alpha": 1,
    "scale": 1,
    "input_scale": 1,
    "min": -math.inf,
    "max": math.inf,
}
# These stay calls where they mix types, or take integers. cocolab's own operators have the rest.
FUNCTIONS |= {
    **{
        f"aten.{name}.{overload}": (name, "self", "other")
        for name in ("add", "sub", "mul", "div", "eq", "lt", "gt", "fmod", "remainder")
        for overload in ("Tensor", "Scalar")
    },
    **{
        f"aten.{spelled}.{overload}": (f"bitwise_{name}", "self", "other")
        for name in ("and", "or", "xor")
        for spelled in (f"bitwise_{name}", f"__{name}__")
        for overload in ("Tensor", "Scalar")
    },
    **{f"aten.{name}.default": (name, "self", "other") for name in _OF_TWO_TENSORS.split()},
    **{f"aten.rsub.{overload}": ("sub", "other", "self") for overload in ("Tensor", "Scalar")},
    **{f"aten.div.{overload}_mode": ("div", "self", "other") for overload in ("Tensor", "Scalar")},
    **{
        f"aten.where.{overload}": ("where", "condition", "self", "other")
        for overload in ("self", "Scalar", "ScalarSelf", "ScalarOther")
    },
    **{
        f"aten.{name}.default": ("clamp", "self", "min", "max")
        for name in ("clamp", "clip", "clamp_min", "clamp_max")
    },
    "aten.isnan.default": ("ne", "self", "self"),
    "aten.logical_not.default": ("logical_not", "self"),
    **{
        f"onnx.Bitwise{name}": (f"bitwise_{name.lower()}", "A", "B")
        for name in ("And", "Or", "Xor")
    },
    "onnx.Clip": ("clamp", "input", "min", "max"),
    "onnx.Div": ("truncate_divide", "A", "B"),
    "onnx.IsNaN": ("ne", "X", "X"),
    "onnx.Mod": ("remainder", "A", "B"),
    "onnx.Xor": ("logical_xor", "A", "B"),
}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "truncate_divide"}
_GELUS = {"none": "gelu", "tanh": "gelu_by_tanh"}
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def is_function(graph: Graph, node: Node) -> bool:
    return fits_a_loop(graph, _as_function(node), fast_math=True)


def as_function(editor: Editor, node: Node) -> str:
    return editor.emit_like(_as_function(node))


def is_arithmetic(graph: Graph, node: Node) -> bool:
    """Whether a loop can hold an operator or a call, and it broadcasts in the usual way."""
    return node.op != _PRELU and is_function(graph, node)


def _as_function(node: Node) -> Node:
    """Return a call as a `function` node. Any other node comes back as it is."""
    if node.op not in FUNCTIONS:
        return node
    function, *names = FUNCTIONS[node.op]
    function = _variant(function, node.attrs)
    attrs = _DEFAULTS | {name: value for name, value in node.attrs.items() if value is not None}
    given: list[Any] = [attrs.get(name) if isinstance(name, str) else name for name in names]
    if function is None or not all(isinstance(x, Ref) or _fits_float32(x) for x in given):
        return node
    arguments = tuple(x if isinstance(x, Ref) else float(x) for x in given)
    layout = {"by_channel": True} if node.op == _PRELU else {}
    return wrapped(node, "function", function=function, arguments=arguments, **layout)


def _variant(function: str, attrs: Mapping[str, Any]) -> str | None:
    """Return the function that a call's settings make of its usual one, if a loop has it."""
    if function == "gelu":
        return _GELUS.get(attrs.get("approximate", "none"))
    if function == "div":
        return _DIVISIONS.get(attrs.get("rounding_mode"))
    if function in ("add", "sub") and attrs.get("alpha", 1) != 1:
        return None
    return "fmod" if attrs.get("fmod") else function


def _fits_float32(value: Any) -> bool:
    return type(value) in (bool, int, float) and not _LARGEST_FLOAT < abs(value) < math.inf
