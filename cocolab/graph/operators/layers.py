"""The layers of a network: convolutions, matrix products, BatchNorm and pools."""

# ruff: noqa: RUF012

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph.calls.references.normalisation import normalised
from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import (
    BOOL,
    INT,
    Batched,
    Operator,
    broadcast_shapes,
    may_match,
    may_reach,
    nonzeros,
    one_of,
    require,
    tuple_of,
)
from cocolab.graph.operators.elementwise import quantised
from cocolab.graph.operators.weights import COLUMNS, FILTERS, ROWS, Weights
from cocolab.graph.sizes import may_equal
from cocolab.graph.windows import Window, windows
from cocolab.graph.winograd import SQUARES, winograd2d

UNBOUNDED = (-math.inf, math.inf)
_SLIDING = {"stride": tuple_of(INT, 2), "padding": tuple_of(INT, 4), "dilation": tuple_of(INT, 2)}
_POOLING = {**_SLIDING, "taps": tuple_of(INT, 2), "ceil_mode": BOOL}


class Layer(Operator):
    """An operator that takes a batch first, and then perhaps what is the same for all samples."""

    def by_sample(self, node: Node, given: Batched) -> bool:
        return given.only_first_varies and len(given.shapes[0]) > 1


class Weighted(Layer):
    """Multiplies x by a weight, and perhaps adds a bias."""

    arity, optional_inputs = 2, 1

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        raise NotImplementedError

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        x, weight, bias, residual = weighted_inputs(node, shapes)
        result = self.product_shape(node, x, weight)
        require(bias in (None, weight[:1]), f"a bias of {bias} does not suit {weight[0]} filters")
        require(residual in (None, result), f"{residual} cannot be added to {result}")
        return (*result[:-2], result[-2] // 2, result[-1] // 2) if "pool" in node.attrs else result

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, weight, bias, residual = weighted_inputs(node, values)
        result = self.product(node, x, weight, bias)
        if "rounding" in node.attrs:
            result = quantised(result, *node.attrs["rounding"])
        if residual is not None:
            result = result + residual
        if "clamp" in node.attrs:
            result = result.clamp(*node.attrs["clamp"])
        return functional.max_pool2d(result, 2) if "pool" in node.attrs else result

    def flops(self, graph: Dataflow, node: Node) -> int:
        x, weight = (graph.types[name].shape for name in node.inputs[:2])
        cells = math.prod(self.product_shape(node, x, weight))
        return 2 * cells // weight[0] * nonzeros(graph, node.inputs[1])


class Conv2d(Weighted):
    attrs = {**_SLIDING, "groups": INT}
    epilogue = ("rounding", "residual", "clamp", "pool")
    weights = Weights((1,), FILTERS, may_be_sparse=True)

    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        require(len(x) == len(weight) == 4, "it takes a batch of pictures")
        groups = node.attrs["groups"]
        require(may_reach(1, groups) and weight[0] % groups == 0, f"it cannot make {groups} groups")
        channels = weight[1] * groups
        require(may_equal(x[1], channels), f"it takes {channels} channels, not {x[1]}")
        return (x[0], weight[0], *_slide(windows_of(node, weight), x))

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        attrs = node.attrs
        top, left, bottom, right = attrs["padding"]
        if (top, left) != (bottom, right):
            x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
        return functional.conv2d(
            x, weight, bias, attrs["stride"], (top, left), attrs["dilation"], attrs["groups"]
        )


class Winograd2d(Weighted):
    """A 3x3 layer with its weight in the Winograd domain. It is no convolution once pruned."""

    attrs = {"padding": tuple_of(INT, 4)}
    epilogue = ("rounding", "residual", "clamp", "pool")
    # The transforms would multiply the error of rounding a filter's places to one scale.
    weights = Weights((1,), None, may_be_sparse=True)

    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        require(len(x) == len(weight) == 4, "it takes a batch of pictures")
        require(weight[2:] in SQUARES, "its weight has neither 4x4 nor 6x6 places")
        require(may_equal(x[1], weight[1]), f"it takes {weight[1]} channels, not {x[1]}")
        return (x[0], weight[0], *_slide(windows_of(node), x))

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return winograd2d(x, weight, bias, node.attrs["padding"])

    def flops(self, graph: Dataflow, node: Node) -> int:
        x, weight = (graph.types[name].shape for name in node.inputs[:2])
        samples, _, *sides = self.product_shape(node, x, weight)
        squares = math.prod(-(-side // SQUARES[weight[2:]]) for side in sides)
        return 2 * samples * squares * nonzeros(graph, node.inputs[1])


class Linear(Weighted):
    attrs = {}
    epilogue = ("residual", "clamp")
    weights = Weights((1,), ROWS, may_be_sparse=True)

    def product_shape(self, node: Node, x: Shape, weight: Shape) -> Shape:
        require(len(x) > 0 and len(weight) == 2, "it takes vectors and a matrix")
        require(may_equal(x[-1], weight[1]), f"it takes {weight[1]} features, not {x[-1]}")
        return (*x[:-1], weight[0])

    def product(self, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)


class Matmul(Operator):
    """Multiplies as `@` does. `flipped` says whether to swap each input's last two axes first."""

    arity = 2
    attrs = {"flipped": tuple_of(BOOL, 2)}
    weights = Weights((1,), COLUMNS, may_be_sparse=True)

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        left, right = self.factors(node, *shapes)
        require(len(left) > 0 and len(right) > 0, "it cannot multiply a number")
        inner, columns = (right[-2], right[-1:]) if len(right) > 1 else (right[0], ())
        require(may_equal(left[-1], inner), f"{list(left)} cannot be multiplied by {list(right)}")
        return (*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)

    @staticmethod
    def factors(node: Node, *shapes: Shape) -> list[Shape]:
        pairs = zip(shapes, node.attrs["flipped"], strict=True)
        return [(*shape[:-2], shape[-1], shape[-2]) if flip else shape for shape, flip in pairs]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        pairs = zip(values, node.attrs["flipped"], strict=True)
        return torch.matmul(*(value.mT if flip else value for value, flip in pairs))

    def flops(self, graph: Dataflow, node: Node) -> int:
        left, _ = self.factors(node, *(graph.types[name].shape for name in node.inputs))
        dense = graph.types[node.name].size * left[-1]
        weight = node.inputs[node.inputs[1] in graph.constants]
        return 2 * dense * nonzeros(graph, weight) // max(1, graph.types[weight].size)

    def by_sample(self, node: Node, given: Batched) -> bool:
        ranks = list(map(len, given.shapes))
        if ranks == [2, 2]:  # the samples are the rows of the first
            return given.only_first_varies and not node.attrs["flipped"][0]
        is_shared = [rank == 2 and not own for rank, own in zip(ranks, given.varies, strict=True)]
        return min(ranks) > 1 and all(is_shared[n] or given.lines_up(n) for n in (0, 1))


class BatchNorm(Layer):
    """Normalises each channel. Inputs are x, scale, shift, mean and variance."""

    arity = 5
    attrs = {"eps": one_of(float)}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        x, *statistics = shapes
        fits = len(statistics) == 4 and len(x) > 1 and all(may_match(s, x[1:2]) for s in statistics)
        require(fits, f"it takes {statistics[0]} channels, not {x[1:2]}")
        return x

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, scale, shift, mean, variance = values
        if mean.requires_grad or variance.requires_grad:  # they were computed from the input
            return normalised(x, mean, variance, scale, shift, node.attrs["eps"])
        return functional.batch_norm(x, mean, variance, scale, shift, eps=node.attrs["eps"])


class Pool(Layer):
    def shape(self, node: Node, *shapes: Shape) -> Shape:
        axes = windows_of(node)
        require(len(shapes[0]) == 4, "it takes a batch of pictures")
        require(all(axis.before == axis.after for axis in axes), "it pads one side more")
        require(all(2 * axis.before <= axis.taps for axis in axes), "it pads over half its window")
        return (*shapes[0][:2], *_slide(axes, shapes[0], ceil_mode=node.attrs["ceil_mode"]))

    @staticmethod
    def geometry(node: Node) -> tuple[Any, Any, Any]:
        return node.attrs["taps"], node.attrs["stride"], node.attrs["padding"][:2]


class MaxPool2d(Pool):
    attrs = _POOLING

    def run(self, node: Node, *values: Tensor) -> Tensor:
        options = node.attrs["dilation"], node.attrs["ceil_mode"]
        return functional.max_pool2d(values[0], *self.geometry(node), *options)


class AvgPool2d(Pool):
    attrs = {
        **_POOLING,
        "dilation": tuple_of(lambda gap: INT(gap) and gap == 1, 2),
        "count_padding": BOOL,
    }

    def run(self, node: Node, *values: Tensor) -> Tensor:
        options = node.attrs["ceil_mode"], node.attrs["count_padding"]
        return functional.avg_pool2d(values[0], *self.geometry(node), *options)


class AdaptiveAvgPool2d(Layer):
    attrs = {"size": tuple_of(INT, 2)}

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        rows, columns = node.attrs["size"]
        require(len(shapes[0]) == 4 and may_reach(1, rows, columns), "it takes and gives pictures")
        return (*shapes[0][:2], rows, columns)

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(values[0], node.attrs["size"])


LAYERS: dict[str, Operator] = {
    "conv2d": Conv2d(),
    "winograd2d": Winograd2d(),
    "linear": Linear(),
    "matmul": Matmul(),
    "batch_norm": BatchNorm(),
    "max_pool2d": MaxPool2d(),
    "avg_pool2d": AvgPool2d(),
    "adaptive_avg_pool2d": AdaptiveAvgPool2d(),
}
WEIGHTED = tuple(op for op, operator in LAYERS.items() if isinstance(operator, Weighted))


def weighted_inputs(node: Node, inputs: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """Pick x, weight, bias and residual from anything that is listed as the node's inputs are."""
    x, weight, *rest = inputs
    residual = rest.pop() if "residual" in node.attrs else None
    return x, weight, rest[0] if rest else None, residual


def windows_of(node: Node, weight: Shape | None = None) -> tuple[Window, Window]:
    """Return the windows of a pool, or of a convolution with a weight of this shape."""
    attrs = node.attrs
    if node.op == "winograd2d":
        return windows((3, 3), (1, 1), (1, 1), attrs["padding"])
    taps = attrs["taps"] if weight is None else (weight[2], weight[3])
    return windows(taps, attrs["stride"], attrs["dilation"], attrs["padding"])


def _slide(axes: tuple[Window, Window], x: Shape, *, ceil_mode: bool = False) -> Shape:
    sound = all(
        may_reach(1, a.taps, a.stride, a.dilation) and may_reach(0, a.before, a.after) for a in axes
    )
    require(sound, "its window, stride and dilation must be positive, and no padding negative")
    size = tuple(
        a.positions(side, ceil_mode=ceil_mode) for a, side in zip(axes, x[2:], strict=True)
    )
    require(may_reach(1, *size), "the picture is smaller than its window")
    return size
