"""Pooling, over windows or whole images."""

import math

import torch
from torch import Tensor

from cocolab.graph.calls.references.convolutions import for_rank
from cocolab.graph.calls.references.registry import ints, reference, unsupported
from cocolab.graph.calls.references.shapes import padded
from cocolab.graph.calls.references.sliding import AutoPad, Margins, Sliding


def _reach(sliding: Sliding, x: Tensor, ceil_mode: int) -> Margins:
    """The padding after which the windows fit without rounding up."""
    if not ceil_mode:
        return sliding.margins
    pairs = zip(sliding.margins, sliding.overhang(x.shape[2:]), strict=True)
    return [(before, after + extra) for (before, after), (_, extra) in pairs]


def _torch_padding(sliding: Sliding) -> list[int] | None:
    """The padding, if torch's pooling takes it: alike at both ends, and half a kernel at most."""
    pairs = zip(sliding.margins, sliding.kernel, strict=True)
    return sliding.symmetric if all(2 * before <= k for (before, _), k in pairs) else None


def _window_sums(sliding: Sliding, x: Tensor) -> Tensor:
    return sliding.unfolded(x).sum(list(range(-len(sliding.kernel), 0)))


@reference("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    outputs: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **window: list[int],
) -> Tensor | tuple[Tensor, Tensor]:
    pool, real = for_rank("max_pool", x), x if x.is_floating_point() else x.float()
    sliding = Sliding.of(kernel_shape, **window).over(x.shape[2:], auto_pad)
    kernel, strides, dilations = sliding.kernel, sliding.strides, sliding.dilations
    if outputs == 1 and (padding := _torch_padding(sliding)):
        return pool(real, kernel, strides, padding, dilations, bool(ceil_mode)).to(x.dtype)

    reach = _reach(sliding, x, ceil_mode)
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
    ceil_mode: int = 0,
    **window: list[int],
) -> Tensor:
    sliding = Sliding.of(kernel_shape, **window).over(x.shape[2:], auto_pad)
    padding = _torch_padding(sliding)
    if padding and x.dim() <= 4 and sliding.spans == sliding.kernel:
        options = bool(ceil_mode), bool(count_include_pad)
        return for_rank("avg_pool", x)(x, sliding.kernel, sliding.strides, padding, *options)

    counted = padded(x.new_ones(x.shape[2:]), sliding.margins, count_include_pad)
    if ceil_mode:
        overhang = sliding.overhang(x.shape[2:])
        if count_include_pad and sliding.spans != sliding.kernel and max(overhang) > (0, 0):
            # ONNX's own test counts what hangs over the edge, and onnxruntime does not.
            raise unsupported("AveragePool", "dilations, ceil_mode and count_include_pad at once")
        counted = padded(counted, overhang)
    sums = _window_sums(sliding, padded(x, _reach(sliding, x, ceil_mode)))
    return sums / _window_sums(sliding, counted)


@reference("LpPool")
def lp_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad,
    p: int,
    ceil_mode: int = 0,
    **window: list[int],
) -> Tensor:
    sliding = Sliding.of(kernel_shape, **window).over(x.shape[2:], auto_pad)
    return _window_sums(sliding, padded(x.abs() ** p, _reach(sliding, x, ceil_mode))) ** (1 / p)


@reference("MaxUnpool")
def max_unpool(
    x: Tensor,
    i: Tensor,
    kernel_shape: list[int],
    output_shape: Tensor | None = None,
    **window: list[int],
) -> Tensor:
    sliding = Sliding.of(kernel_shape, **window)
    axes = zip(x.shape[2:], sliding.strides, sliding.kernel, sliding.margins, strict=True)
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
