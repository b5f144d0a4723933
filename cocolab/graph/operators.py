"""cocolab's own operators, each with its shape rule, its work and its reference in torch.

Generated code checks no bounds, so a shape rule refuses everything that a kernel could not take.
An operator that is not defined here is a call into torch; see `torch_calls`.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.errors import InputError
from cocolab.graph import torch_calls
from cocolab.graph.node import Node, Shape, TensorType
from cocolab.graph.windows import Window, windows

if TYPE_CHECKING:
    from cocolab.graph.graph import Graph

UNBOUNDED = (-math.inf, math.inf)


class Operator:
    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return shapes[0]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        raise NotImplementedError


class Weighted(Operator):
    """Inputs are x, a weight, and perhaps a bias.

    Fusion adds an epilogue, in this order: `residual` (the last input is added), `clamp` (a pair
    of bounds) and `pool` (the largest of each 2x2 square).
    """

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        raise NotImplementedError

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        x, weight, bias, residual = weighted_inputs(node, shapes)
        result = self.product_shape(node, x, weight)
        _require(bias in (None, weight[:1]), f"a bias of {bias} does not suit {weight[0]} filters")
        _require(residual in (None, result), f"{residual} cannot be added to {result}")
        return (*result[:-2], result[-2] // 2, result[-1] // 2) if "pool" in node.attrs else result

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, weight, bias, residual = weighted_inputs(node, values)
        result = self.product(node, x, weight, bias)
        if residual is not None:
            result = result + residual
        if "clamp" in node.attrs:
            result = result.clamp(*node.attrs["clamp"])
        return functional.max_pool2d(result, 2) if "pool" in node.attrs else result


class Conv2d(Weighted):
    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        channels = weight[1] * node.attrs["groups"]
        _require(x[1] == channels, f"it takes {channels} channels, not {x[1]}")
        return (x[0], weight[0], *_slide(windows_of(node, weight), x))

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        attrs = node.attrs
        top, left, bottom, right = attrs["padding"]
        if (top, left) != (bottom, right):
            x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
        return functional.conv2d(
            x, weight, bias, attrs["stride"], (top, left), attrs["dilation"], attrs["groups"]
        )


class Linear(Weighted):
    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        _require(x[-1] == weight[1], f"it takes {weight[1]} features, not {x[-1]}")
        return (*x[:-1], weight[0])

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)


class BatchNorm(Operator):
    """Inputs are x, scale, shift, mean and variance."""

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        x, *statistics = shapes
        _require(set(statistics) == {x[1:2]}, f"it takes {statistics[0]} channels, not {x[1:2]}")
        return x

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, scale, shift, mean, variance = values
        return functional.batch_norm(x, mean, variance, scale, shift, eps=node.attrs["eps"])


class Clamp(Operator):
    """ReLU is a clamp from zero to infinity."""

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].clamp(*node.attrs["clamp"])


class Add(Operator):
    """Of two tensors of one shape, with a clamp if fusion gave it one."""

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        _require(shapes[0] == shapes[1], f"{shapes[0]} cannot be added to {shapes[1]}")
        return shapes[0]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        total = values[0] + values[1]
        return total.clamp(*node.attrs["clamp"]) if "clamp" in node.attrs else total


class Pool(Operator):
    def shape(self, node: Node, *shapes: Shape) -> Shape:
        axes = windows_of(node)
        _require(all(2 * axis.before <= axis.taps for axis in axes), "it pads over half its window")
        return (*shapes[0][:2], *_slide(axes, shapes[0], ceil_mode=node.attrs["ceil_mode"]))

    @staticmethod
    def geometry(node: Node) -> tuple[Any, Any, Any]:
        return node.attrs["taps"], node.attrs["stride"], node.attrs["padding"][:2]


class MaxPool2d(Pool):
    def run(self, node: Node, *values: Tensor) -> Tensor:
        options = node.attrs["dilation"], node.attrs["ceil_mode"]
        return functional.max_pool2d(values[0], *self.geometry(node), *options)


class AvgPool2d(Pool):
    def run(self, node: Node, *values: Tensor) -> Tensor:
        options = node.attrs["ceil_mode"], node.attrs["count_padding"]
        return functional.avg_pool2d(values[0], *self.geometry(node), *options)


class AdaptiveAvgPool2d(Operator):
    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return (*shapes[0][:2], *node.attrs["size"])

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(values[0], node.attrs["size"])


class Reshape(Operator):
    """Also flatten, squeeze, and whatever leaves a tensor as it is, such as dropout."""

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        shape = node.attrs["shape"]
        _require(math.prod(shape) == math.prod(shapes[0]), f"{shapes[0]} cannot become {shape}")
        return shape

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return values[0].reshape(node.attrs["shape"])


OPERATORS: dict[str, Operator] = {
    "conv2d": Conv2d(),
    "linear": Linear(),
    "batch_norm": BatchNorm(),
    "clamp": Clamp(),
    "add": Add(),
    "max_pool2d": MaxPool2d(),
    "avg_pool2d": AvgPool2d(),
    "adaptive_avg_pool2d": AdaptiveAvgPool2d(),
    "reshape": Reshape(),
}
WEIGHTED = ("conv2d", "linear")


def weighted_inputs(node: Node, inputs: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """x, weight, bias and residual, from anything that is listed as the node's inputs are."""
    x, weight, *rest = inputs
    residual = rest.pop() if "residual" in node.attrs else None
    return x, weight, rest[0] if rest else None, residual


def windows_of(node: Node, weight: Shape | None = None) -> tuple[Window, Window]:
    """The windows of a pool, or of a convolution with a weight of this shape."""
    attrs = node.attrs
    taps = attrs["taps"] if weight is None else (weight[2], weight[3])
    return windows(taps, attrs["stride"], attrs["dilation"], attrs["padding"])


def run_node(node: Node, values: Sequence[Any]) -> Any:
    """The node's result, computed by torch from its inputs' values."""
    if torch.is_autocast_enabled("cpu"):  # the caller's setting would change the result's type
        with torch.autocast("cpu", enabled=False):
            return run_node(node, values)
    if node.op in OPERATORS:
        return OPERATORS[node.op].run(node, *values)
    return torch_calls.run(node, values)


def result_type(node: Node, types: Sequence[TensorType]) -> TensorType:
    """The type that one of cocolab's operators gives."""
    try:
        shape = OPERATORS[node.op].shape(node, *(given.shape for given in types))
    except InputError as error:
        raise InputError(f"Layer {node.label!r} cannot take {types[0]}: {error}.") from None
    return TensorType(shape, types[0].dtype)


def node_flops(graph: "Graph", node: Node) -> int:
    """2 x the multiply-adds of a convolution or matrix product, zero weights left out."""
    if node.op not in WEIGHTED:
        return torch_calls.flops(node, graph.types, graph.constants)
    x, weight = (graph.types[name].shape for name in node.inputs[:2])
    operator = OPERATORS[node.op]
    assert isinstance(operator, Weighted)
    positions = math.prod(operator.product_shape(node, x, weight)) // weight[0]
    values = graph.constants.get(node.inputs[1])
    kept = math.prod(weight) if values is None else int(torch.count_nonzero(values))
    return 2 * positions * kept


def _slide(axes: tuple[Window, Window], x: Shape, *, ceil_mode: bool = False) -> Shape:
    sound = all(min(a.taps, a.stride, a.dilation) > 0 and min(a.before, a.after) >= 0 for a in axes)
    _require(sound, "its window, stride and dilation must be positive, and no padding negative")
    size = tuple(
        a.positions(side, ceil_mode=ceil_mode) for a, side in zip(axes, x[2:], strict=True)
    )
    _require(min(size) > 0, "the picture is smaller than its window")
    return size


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)
