"""Whatever a layer's weights or its padding can take in. A zero weight stays zero."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph.folding import scale_and_shift
from cocolab.graph.operators import WEIGHTED, suits_a_kernel
from cocolab.graph.operators.base import with_rank
from cocolab.graph.rewriting.queries import both_ways, constant_like, dwarfs
from cocolab.graph.rewriting.rules.registry import exact, fast_math
from cocolab.graph.value import Value

# Calls that are layers too, with their names for the weight, the bias and the number of groups.
_CALLS = {
    **dict.fromkeys(("onnx.Conv", "onnx.ConvTranspose"), ("W", "B", "group")),
    **dict.fromkeys(
        (f"aten.conv{n}d.{variant}" for n in (1, 2, 3) for variant in ("default", "padding")),
        ("weight", "bias", "groups"),
    ),
    **dict.fromkeys(
        (
            "aten.conv_transpose1d.default",
            "aten.conv_transpose2d.input",
            "aten.conv_transpose3d.input",
        ),
        ("weight", "bias", "groups"),
    ),
}
_NORMS = {"onnx.LayerNormalization": ("Scale", "B"), "aten.layer_norm.default": ("weight", "bias")}
_MOST_COPIES = 4  # of a weight that several layers share, as the steps of a recurrence do
_WEIGHT = torch.linspace(-1, 2, 54).view(3, 2, 3, 3)
_MATRIX, _ROW, _PICTURES = _WEIGHT.view(6, 9), torch.ones(1, 6), (2, 2, 6, 6)
_BIAS = torch.arange(6.0)
_NORM: list[Any] = [
    torch.tensor(values) for values in ([1.0, -2, 0], [3.0, 1, 0.1], [4.0, -1, 0], [1.0, 0, 2])
]


@dataclass(frozen=True)
class Layer:
    """A node that scales and shifts each channel of its result by constants, among other work."""

    value: Value
    weight: Value
    bias: Value | None
    axis: int  # of the channels in the result

    @classmethod
    def of(cls, value: Value) -> "Layer | None":
        """Only one that a single node reads, since its result is about to change."""
        if value.op in _NORMS:
            weight, bias = map(value.argument, _NORMS[value.op])
            constants, axis = [weight, *filter(None, [bias])], value.rank - 1
            if not weight or any(each.shape != value.shape[-1:] for each in constants):
                return None
        elif value.op in _CALLS:
            weight, bias = map(value.argument, _CALLS[value.op][:2])
            constants = [weight, *filter(None, [bias])]
            axis = value.rank - weight.rank + 1
        elif value.op in (*WEIGHTED, "batch_norm"):
            constants = value.operands[1:]
            weight, bias = constants[0], (*constants, None)[1]
            axis = value.rank - 1 if value.op == "linear" else 1
        else:
            return None
        fixed = all(constant.is_constant for constant in constants)
        if not fixed or value.is_shared or (value.op == "batch_norm" and _cancels(value)):
            return None
        return cls(value, weight, bias, axis)

    @property
    def is_off_centre(self) -> bool:
        """Whether its bias dwarfs its weights, as where it takes a large mean off its input."""
        weights = self.weight.tensor
        if not self.bias or not weights.numel():
            return False
        filters = weights.reshape(len(weights), -1).double()
        return dwarfs(self.bias.tensor, filters.norm(dim=1).max())

    def per_channel(self, constant: Value) -> Tensor | None:
        return _along(constant, self.value, self.axis)

    def affine(self, scale: Tensor | None, shift: Tensor | None) -> Value | None:
        """The layer that gives `result * scale + shift`, for a number for each channel."""
        weight: Value | None = self.weight
        bias = self.bias.tensor.double() if self.bias else None
        if scale is not None:
            weight = _scaled(self.weight, self._spread(scale))
            bias = None if bias is None else bias * scale
        if shift is not None:
            bias = shift if bias is None else bias + shift
        name = self.bias.name if self.bias else f"{self.weight.name.removesuffix('.weight')}.bias"
        offsets = None if bias is None else Value.constant(bias.to(self.value.dtype), name)
        if weight is None or (offsets and not offsets.tensor.isfinite().all()):
            return None
        if self.value.is_call:
            names = _NORMS.get(self.value.op) or _CALLS[self.value.op]
            return self.value.with_arguments(**{names[0]: weight, names[1]: offsets})
        x, *rest = self.value.operands
        return self.value.on(x, weight, *filter(None, [offsets]), *rest[2:])

    def _spread(self, scale: Tensor) -> Tensor:
        """A transposed convolution has its output channels on the second axis, by group."""
        shape = self.weight.shape
        if "ranspose" not in self.value.op:
            return scale.view(-1, *[1] * (len(shape) - 1))
        groups = self.value.attrs[_CALLS[self.value.op][2]]
        return _by_group(scale, groups, shape)


def _cancels(norm: Value, bias: Tensor | float = 0) -> bool:
    """Whether a BatchNorm takes off a mean that dwarfs its result, beyond a bias just before it."""
    statistics = [each.tensor for each in norm.operands[1:]]
    scale, shift = scale_and_shift(statistics, norm.attrs["eps"])
    sizes = statistics[0].abs().double() + statistics[1].abs()
    # A channel that training has switched off is measured against the others.
    return dwarfs(bias * scale + shift, sizes.maximum(sizes.mean()))


def _by_group(scale: Tensor, groups: int, shape: tuple[int, ...]) -> Tensor:
    """Numbers for the channels along a weight's second axis, which each group has its own of."""
    rows = scale.view(groups, shape[1]).repeat_interleave(shape[0] // groups, 0)
    return rows.view(*shape[:2], *[1] * (len(shape) - 2))


def _scaled(weight: Value, scale: Tensor) -> Value | None:
    """A tiny weight may vanish, as it hardly counted; a scale may not."""
    copies = weight.dag.memory.setdefault(("scaled", weight), {})
    key = scale.shape, scale.numpy().tobytes()
    if (
        key not in copies
        and len(copies) < _MOST_COPIES
        and (factor := constant_like(weight, scale))
    ):
        tensor = weight.tensor * factor.tensor
        if not tensor.numel() or math.isfinite(tensor.abs().max()):
            copies[key] = Value.constant(tensor, weight.name)
    return copies.get(key)


def _along(constant: Value, like: Value, axis: int) -> Tensor | None:
    """One number for each position along the axis, if the constant varies along no other."""
    if not constant.is_constant or constant.rank > like.rank or type(like.shape[axis]) is not int:
        return None
    shape = with_rank(constant.shape, like.rank)
    if math.prod(shape) != shape[axis] or shape[axis] not in (1, like.shape[axis]):
        return None
    return constant.tensor.double().flatten().expand(like.shape[axis]).contiguous()


@exact("matmul", lambda x: x @ _MATRIX, (9, 6), same_layout=True)
def product_to_linear(value: Value) -> Value | None:
    """A product with a constant matrix is a linear layer, which can be pruned and has kernels."""
    (x, matrix), (flip_x, flip_matrix) = value.operands, value.attrs["flipped"]
    if (
        not matrix.is_constant
        or matrix.rank != 2
        or not all(suits_a_kernel(v.type) for v in (x, matrix))
    ):
        return None
    weight = matrix if flip_matrix else matrix.flipped()
    return Value.of("linear", x.flipped() if flip_x else x, weight)


@fast_math(
    "batch_norm", lambda x: functional.batch_norm(functional.conv2d(x, _WEIGHT), *_NORM), _PICTURES
)
def fold_batch_norm(value: Value) -> Value | None:
    """BatchNorm after a layer becomes part of its weights and its bias."""
    layer, statistics = Layer.of(value.operands[0]), value.operands[1:]
    if layer is None or layer.axis != 1 or not all(each.is_constant for each in statistics):
        return None
    if _cancels(value, layer.bias.tensor if layer.bias else 0):
        return None
    return layer.affine(*scale_and_shift([each.tensor for each in statistics], value.attrs["eps"]))


@fast_math("mul", lambda x: functional.conv2d(x, _WEIGHT) * 3, _PICTURES)
def fold_scale(value: Value) -> Value | None:
    """A scale for each channel after a layer becomes part of its weights."""
    for x, constant in both_ways(value):
        if (layer := Layer.of(x)) and (scale := layer.per_channel(constant)) is not None:
            return None if layer.is_off_centre else layer.affine(scale, None)
    return None


@fast_math("add sub", lambda x: functional.conv2d(x, _WEIGHT) + 3, _PICTURES)
def fold_shift(value: Value) -> Value | None:
    """A shift for each channel after a layer becomes part of its bias."""
    for x, constant in both_ways(value):
        if (layer := Layer.of(x)) and (shift := layer.per_channel(constant)) is not None:
            return layer.affine(None, shift if value.op == "add" else -shift)
    return None


@fast_math("mul", lambda x: functional.conv2d(x, _WEIGHT).relu() * 3, _PICTURES)
def fold_scale_through_relu(value: Value) -> Value | None:
    """3 * relu(layer(x)) → relu(3 * layer(x)). Only a positive scale may cross a ReLU."""
    for relu, constant in both_ways(value):
        if relu.op != "clamp" or relu.attrs["clamp"] != (0, math.inf) or relu.is_shared:
            continue
        layer = Layer.of(relu.operands[0])
        if layer and (scale := layer.per_channel(constant)) is not None and (scale > 0).all():
            scaled = None if layer.is_off_centre else layer.affine(scale, None)
            return scaled and relu.on(scaled)
    return None


@fast_math(
    "conv2d winograd2d linear", lambda x: functional.conv2d(x * 3, _WEIGHT, padding=1), _PICTURES
)
def fold_input_scale(value: Value) -> Value | None:
    """A scale for each channel before a layer becomes part of its weights."""
    product, weight, *bias = value.operands
    if product.op != "mul" or product.is_shared or not weight.is_constant:
        return None
    for x, constant in both_ways(product):
        scale = _along(constant, product, product.rank - 1 if value.op == "linear" else 1)
        if scale is not None and x.shape == product.shape:
            scaled = _scaled(weight, _by_group(scale, value.attrs.get("groups", 1), weight.shape))
            return scaled and value.on(x, scaled, *bias)
    return None


@fast_math(
    "conv2d linear",
    lambda x: functional.conv2d(functional.batch_norm(x, *_NORM), _WEIGHT.transpose(0, 1)),
    (2, 3, 6, 6),
)
def fold_input_batch_norm(value: Value) -> Value | None:
    """BatchNorm before a layer becomes part of it, unless the layer pads, which is not shifted."""
    norm, weight, *bias = value.operands
    if norm.op != "batch_norm" or norm.is_shared or any(value.attrs.get("padding", ())):
        return None
    x, *statistics = norm.operands
    if not all(each.is_constant for each in (weight, *bias, *statistics)) or x.rank != weight.rank:
        return None
    if _cancels(norm):
        return None
    scale, shift = (
        _by_group(numbers, value.attrs.get("groups", 1), weight.shape)
        for numbers in scale_and_shift([each.tensor for each in statistics], norm.attrs["eps"])
    )
    offsets = (weight.tensor * shift).flatten(1).sum(1) + (bias[0].tensor if bias else 0)
    scaled, shifted = _scaled(weight, scale), constant_like((bias or [norm])[0], offsets)
    return scaled and shifted and value.on(x, scaled, Value.constant(shifted.tensor))


@fast_math("linear", lambda x: functional.linear(functional.linear(x, _MATRIX, _BIAS), _ROW))
def merge_linear_layers(value: Value) -> Value | None:
    """Two linear layers with nothing between them are one, if that has fewer weights."""
    first = Layer.of(value.operands[0]) if value.operands[0].op == "linear" else None
    _, weight, *bias = value.operands
    if (
        first is None
        or first.is_off_centre
        or not all(each.is_constant for each in (weight, *bias))
    ):
        return None
    kept = sum(int(each.tensor.count_nonzero()) for each in (first.weight, weight))
    if weight.shape[0] * first.weight.shape[1] >= kept:
        return None
    outer = weight.tensor.double()
    merged = constant_like(weight, outer @ first.weight.tensor.double())
    if first.bias:
        offsets = outer @ first.bias.tensor.double() + (bias[0].tensor if bias else 0)
        bias = [Value.constant(offsets.to(value.dtype), first.bias.name)]
    return merged and value.on(first.value.operands[0], merged, *bias)


@fast_math(
    "conv2d winograd2d onnx.Conv",
    lambda x: functional.conv2d(functional.pad(x, (1, 2, 0, 1)), _WEIGHT),
    _PICTURES,
)
def pad_into_convolution(value: Value) -> Value | None:
    """A convolution pads with zeros by itself. torch may then sum in another order."""
    if value.op == "onnx.Conv":
        return _padded_call(value)
    padding = _border(value, 0)
    if padding is None:
        return None
    pad, *weights = value.operands
    return value.on(*pad.operands, *weights, padding=padding)


@fast_math(
    "avg_pool2d", lambda x: functional.avg_pool2d(functional.pad(x, (1, 1, 1, 1)), 3), _PICTURES
)
def pad_into_average_pool(value: Value) -> Value | None:
    """An average pads with zeros by itself, if it counts them."""
    if not value.attrs["count_padding"] and any(value.attrs["padding"]):
        return None
    return _padded_pool(value, 0, count_padding=True)


@exact(
    "max_pool2d",
    lambda x: functional.max_pool2d(functional.pad(x, (1, 1, 1, 1), value=-math.inf), 2),
    _PICTURES,
)
def pad_into_max_pool(value: Value) -> Value | None:
    """A maximum pads with minus infinity by itself. Zeros are another matter, and stay."""
    return _padded_pool(value, -math.inf)


def _padded_call(call: Value) -> Value | None:
    pad = call.argument("X")
    if pad.op != "pad" or pad.attrs["value"] != 0 or call.attrs["auto_pad"] != "NOTSET":
        return None
    widths = [pair[end] for end in (0, 1) for pair in pad.attrs["widths"][2:]]
    if set(pad.attrs["widths"][:2]) != {(0, 0)} or not all(type(n) is int for n in widths):
        return None
    own = call.attrs["pads"] or [0] * len(widths)
    return call.with_arguments(X=pad.operands[0], pads=list(map(int.__add__, own, widths)))


def _padded_pool(pool: Value, filler: float, **changes: bool) -> Value | None:
    padding = _border(pool, filler)
    if padding is None or padding[:2] != padding[2:] or pool.attrs["ceil_mode"]:
        return None
    if any(2 * width > taps for width, taps in zip(padding, pool.attrs["taps"], strict=False)):
        return None
    return pool.on(*pool.operands[0].operands, padding=padding, **changes)


def _border(value: Value, filler: float) -> tuple[int, ...] | None:
    """The node's own padding together with that of a pad of `filler` just before it."""
    pad = value.operands[0]
    if pad.op != "pad" or pad.attrs["value"] != filler or not suits_a_kernel(pad.operands[0].type):
        return None
    samples, channels, (top, bottom), (left, right) = pad.attrs["widths"]
    widths = top, left, bottom, right
    if {samples, channels} != {(0, 0)} or not all(type(width) is int for width in widths):
        return None
    return tuple(a + b for a, b in zip(value.attrs["padding"], widths, strict=True))
