"""Operators that work on one element at a time, and broadcast their inputs."""

# ruff: noqa: RUF012

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import (
    DTYPE,
    INT,
    NUMBER,
    Batched,
    Operator,
    broadcast_shapes,
    require,
    tuple_of,
)

HIGHEST_CODE = 255


def is_a_scale(scale: object) -> bool:
    """Whether it is one that a kernel can multiply by another, and still have a normal float32."""
    return type(scale) is float and 2.0**-60 <= scale <= 2.0**60


def quantised(x: Tensor, scale: float, zero_point: int) -> Tensor:
    """Round to 256 levels. Within their range a gradient passes straight through."""
    if torch.onnx.is_in_onnx_export():
        return _as_onnx_pair(x, scale, zero_point)
    steps = (x / scale).clamp(-zero_point, HIGHEST_CODE - zero_point)
    whole = steps.detach().round()
    return (whole + (steps - steps.detach()) if steps.requires_grad else whole) * scale


def _as_onnx_pair(x: Tensor, scale: float, zero_point: int) -> Tensor:
    levels = torch.tensor(scale), torch.tensor(zero_point, dtype=torch.uint8)
    for op, dtype in (("QuantizeLinear", torch.uint8), ("DequantizeLinear", x.dtype)):
        x = torch.onnx.ops.symbolic(f"::{op}", (x, *levels), dtype=dtype, shape=x.shape)
    return x


@dataclass(frozen=True)
class Elementwise(Operator):
    """An operator that applies `function` to each element.

    `steady` says that an element's bits do not depend on where in its tensor it lies. For some
    functions torch has one routine for whole vectors and another for what is left over, and the two
    differ in the last bit or in the sign of a zero.
    """

    function: Callable[..., Tensor]
    onnx: str
    arity: int = 1
    takes: str = "floats"  # or "numbers", "truths" or "any"
    steady: bool = True
    commutes: bool = False
    compares: bool = False

    attrs = {}
    is_elementwise = True

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        require(len(shapes) == self.arity, f"it takes {self.arity} inputs")
        return broadcast_shapes(*shapes)

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        dtype = super().dtype(node, *dtypes)
        require(self.accepts(dtype), f"it takes {self.takes}")
        return torch.bool if self.compares else dtype

    def accepts(self, dtype: torch.dtype) -> bool:
        kinds = {"floats": FLOATS, "numbers": FLOATS + INTEGERS, "truths": (torch.bool,)}
        return dtype in kinds.get(self.takes, PLAIN_TYPES)

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return self.function(*values)

    def by_sample(self, node: Node, given: Batched) -> bool:
        return given.all_line_up


class Add(Elementwise):
    epilogue = ("clamp",)

    def run(self, node: Node, *values: Tensor) -> Tensor:
        total = values[0] + values[1]
        return total.clamp(*node.attrs["clamp"]) if "clamp" in node.attrs else total


class Clamp(Elementwise):
    """Holds each element between two bounds. ReLU is a clamp from zero to infinity."""

    attrs = {"clamp": lambda pair: tuple_of(NUMBER, 2)(pair) and pair[0] <= pair[1]}

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].clamp(*node.attrs["clamp"])


class Quantise(Elementwise):
    """Rounds to the nearest of the 256 levels `scale * (code - zero_point)`, as a QDQ pair does."""

    attrs = {"scale": is_a_scale, "zero_point": lambda n: INT(n) and 0 <= n <= HIGHEST_CODE}

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return quantised(values[0], **node.attrs)


class Power(Elementwise):
    attrs = {"exponent": NUMBER}

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].pow(node.attrs["exponent"])


class Cast(Elementwise):
    attrs = {"dtype": DTYPE}

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        require({dtypes[0], node.attrs["dtype"]} <= set(PLAIN_TYPES), "it has no such conversion")
        return node.attrs["dtype"]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].to(node.attrs["dtype"])


class Where(Elementwise):
    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        require(dtypes[0] == torch.bool, "its condition must be of truths")
        return super().dtype(node, *dtypes[1:])


FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
PLAIN_TYPES = (*FLOATS, *INTEGERS, torch.bool)

ELEMENTWISE: dict[str, Elementwise] = {
    "add": Add(torch.add, "Add", 2, "numbers", commutes=True),
    "sub": Elementwise(torch.sub, "Sub", 2, "numbers"),
    "mul": Elementwise(torch.mul, "Mul", 2, "numbers", commutes=True),
    "div": Elementwise(torch.div, "Div", 2),
    "maximum": Elementwise(torch.maximum, "Max", 2, "numbers", steady=False),
    "minimum": Elementwise(torch.minimum, "Min", 2, "numbers", steady=False),
    "neg": Elementwise(torch.neg, "Neg", takes="numbers"),
    "abs": Elementwise(torch.abs, "Abs", takes="numbers"),
    "reciprocal": Elementwise(torch.reciprocal, "Reciprocal"),
    "sqrt": Elementwise(torch.sqrt, "Sqrt"),
    "floor": Elementwise(torch.floor, "Floor"),
    "ceil": Elementwise(torch.ceil, "Ceil"),
    "exp": Elementwise(torch.exp, "Exp"),
    "log": Elementwise(torch.log, "Log"),
    "sin": Elementwise(torch.sin, "Sin"),
    "cos": Elementwise(torch.cos, "Cos"),
    "tanh": Elementwise(torch.tanh, "Tanh"),
    "erf": Elementwise(torch.erf, "Erf"),
    "sigmoid": Elementwise(torch.sigmoid, "Sigmoid", steady=False),
    "pow": Power(torch.pow, "Pow", takes="numbers", steady=False),
    "clamp": Clamp(torch.clamp, "Clip"),
    "quantise": Quantise(quantised, ""),  # ONNX spells it with two operators
    "cast": Cast(torch.Tensor.to, "Cast", takes="any"),
    "where": Where(torch.where, "Where", 3, "any"),
    "eq": Elementwise(torch.eq, "Equal", 2, "any", commutes=True, compares=True),
    "lt": Elementwise(torch.lt, "Less", 2, "numbers", compares=True),
    "gt": Elementwise(torch.gt, "Greater", 2, "numbers", compares=True),
    "logical_not": Elementwise(torch.logical_not, "Not", takes="truths"),
    "logical_and": Elementwise(torch.logical_and, "And", 2, "truths", commutes=True),
    "logical_or": Elementwise(torch.logical_or, "Or", 2, "truths", commutes=True),
}
