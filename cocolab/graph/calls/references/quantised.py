"""Integers that stand for real numbers: (integer - zero point) x scale.

Their products are summed in float64, where they are exact and torch has quick routines.
"""

import torch
from torch import Tensor

from cocolab.graph.calls.references.convolutions import AS_THE_WEIGHT, conv
from cocolab.graph.calls.references.dtypes import DTYPES, dtype_of, saturated
from cocolab.graph.calls.references.registry import along, reference, unsupported
from cocolab.graph.calls.references.sliding import AutoPad


def _spread(numbers: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, each slice or each block, fit to broadcast."""
    if numbers.numel() == 1:
        return numbers.reshape(())
    if block_size:
        return numbers.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return along(numbers, axis, x.dim()) if numbers.dim() == 1 else numbers


def _centred(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    return x.double() if zero_point is None else x.double() - _spread(zero_point.double(), x, axis)


def _requantised(sums: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return saturated((sums.float() * scale).round() + zero_point.reshape(()), zero_point.dtype)


@reference("QuantizeLinear", ignores=("saturate",))  # which is only about float8
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    dtype = DTYPES.get(output_dtype, torch.uint8) if y_zero_point is None else y_zero_point.dtype
    if dtype.is_floating_point:
        raise unsupported("QuantizeLinear", f"a result of {dtype}")
    working = dtype_of(precision, "precision") if precision else y_scale.dtype
    working = working if working.is_floating_point else torch.float64
    steps = (x.to(working) / _spread(y_scale.to(working), x, axis, block_size)).round().float()
    if y_zero_point is not None:
        steps = steps + _spread(y_zero_point.float(), x, axis, block_size)
    return saturated(steps, dtype)


@reference("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.float()
    if x_zero_point is not None:
        steps = steps - _spread(x_zero_point.float(), x, axis, block_size)
    result = steps * _spread(x_scale.float(), x, axis, block_size)
    return result.to(DTYPES.get(output_dtype, x_scale.dtype))


@reference("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.aminmax() if x.numel() else x.new_zeros(2)
    low, high = low.clamp(max=0), high.clamp(min=0)  # zero must be exact
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero_point = saturated(-low / scale, torch.uint8)
    return quantize_linear(x, scale, zero_point), scale, zero_point


@reference("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero_point, -2) @ _centred(b, b_zero_point, -1)).long().int()


@reference("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    scale = _spread(a_scale.float(), a, -2) * _spread(b_scale.float(), b, -1) / y_scale.reshape(())
    return _requantised(matmul_integer(a, b, a_zero_point, b_zero_point), scale, y_zero_point)


@reference("ConvInteger", ignores=AS_THE_WEIGHT)
def conv_integer(
    x: Tensor,
    w: Tensor,
    auto_pad: AutoPad,
    group: int,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **window: list[int],
) -> Tensor:
    x, w = _centred(x, x_zero_point, 1), _centred(w, w_zero_point, 0)
    return conv(x, w, auto_pad, group, None, **window).long().int()


@reference("QLinearConv", ignores=AS_THE_WEIGHT)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    auto_pad: AutoPad,
    group: int,
    b: Tensor | None = None,
    **window: list[int],
) -> Tensor:
    sums = conv_integer(x, w, auto_pad, group, x_zero_point, w_zero_point, **window)
    if b is not None:
        sums = sums + along(b, 1, x.dim())
    return _requantised(sums, _spread(x_scale * w_scale / y_scale, sums, 1), y_zero_point)
