"""Pooling, over windows or whole images."""

import math

import torch
from torch import Tensor

from cocolab.graph.onnx.references.convolutions import for_rank
from cocolab.graph.onnx.references.registry import ints, reference, unsupported
from cocolab.graph.onnx.references.shapes import padded
from cocolab.graph.onnx.references.sliding import AutoPad, Margins, Sliding


def _reach(window: Sliding, x: Tensor, ceil_mode: int) -> Margins:
    """The padding after which the windows fit without rounding up."""
    if not ceil_mode:
        return window.margins
    pairs = zip(window.margins, window.overhang(x.shape[2:]), strict=True)
    return [(before, after + extra) for (before, after), (_, extra) in pairs]


def _torch_padding(window: Sliding) -> list[int] | None:
    """The padding, if torch's pooling takes it: alike at both ends, and half a kernel at most."""
    pairs = zip(window.margins, window.kernel, strict=True)
    return window.symmetric if all(2 * before <= k for (before, _), k in pairs) else None


def _window_sums(window: Sliding, x: Tensor) -> Tensor:
    return window.unfolded(x).sum(list(range(-len(window.kernel), 0)))


@reference("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    outputs: int,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    pool, real = for_rank("max_pool", x), x if x.is_floating_point() else x.float()
    window = Sliding.of(kernel_shape, strides, dilations, pads).over(x.shape[2:], auto_pad)
    kernel, strides, dilations = window.kernel, window.strides, window.dilations
    if outputs == 1 and (padding := _torch_padding(window)):
        return pool(real, kernel, strides, padding, dilations, bool(ceil_mode)).to(x.dtype)

    reach = _reach(window, x, ceil_mode)
    wide = padded(real, reach, -math.inf)
    values, found = pool(wide, kernel, strides, 0, dilations, return_indices=True)
    if outputs == 1:
        return values.to(x.dtype)
    # torch counts within each padded image, and ONNX within the whole unpadded tensor.
    cells = torch.arange(x.numel()).reshape(x.shape)
    if storage_order:
        cells = cells.reshape(*x.shape[:2], *reversed(x.shape[2:]))
        cells = cells.permute(0, 1, *reversed(range(2, x.dim())))
    indices = padded(cells, reach).flatten(2).gather(2, found.flatten(2))
    return values.to(x.dtype), indices.reshape(values.shape)


@reference("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    count_include_pad: int,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    ceil_mode: int = 0,
) -> Tensor:
    window = Sliding.of(kernel_shape, strides, dilations, pads).over(x.shape[2:], auto_pad)
    padding = _torch_padding(window)
    if padding and x.dim() <= 4 and window.spans == window.kernel:
        options = bool(ceil_mode), bool(count_include_pad)
        return for_rank("avg_pool", x)(x, window.kernel, window.strides, padding, *options)

    counted = padded(x.new_ones(x.shape[2:]), window.margins, count_include_pad)
    if ceil_mode:
        counted = padded(counted, window.overhang(x.shape[2:]))
    sums = _window_sums(window, padded(x, _reach(window, x, ceil_mode)))
    return sums / _window_sums(window, counted)


@reference("LpPool")
def lp_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    p: int,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    ceil_mode: int = 0,
) -> Tensor:
    window = Sliding.of(kernel_shape, strides, dilations, pads).over(x.shape[2:], auto_pad)
    return _window_sums(window, padded(x.abs() ** p, _reach(window, x, ceil_mode))) ** (1 / p)


@reference("MaxUnpool")
def max_unpool(
    x: Tensor,
    i: Tensor,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
    output_shape: Tensor | None = None,
) -> Tensor:
    window = Sliding.of(kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.margins, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + k - sum(margin) for n, stride, k, margin in axes)]
    if output_shape is not None and ints(output_shape) != shape:
        # ONNX counts the indices in the smaller of the two shapes, and onnxruntime in the larger.
        raise unsupported("MaxUnpool", "an output_shape that the kernel and strides do not give")
    return x.new_zeros(math.prod(shape)).scatter(0, i.reshape(-1), x.reshape(-1)).reshape(shape)


def _spatial(x: Tensor) -> list[int]:
    if x.dim() < 3:  # torch would take no axes to mean all of them
        raise ValueError("there is no spatial dimension")
    return list(range(2, x.dim()))


@reference("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial(x), keepdim=True)


@reference("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial(x), keepdim=True)


@reference("GlobalLpPool")
def global_lp_pool(x: Tensor, p: int) -> Tensor:
    return torch.linalg.vector_norm(x, p, _spatial(x), keepdim=True)
