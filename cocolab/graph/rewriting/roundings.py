"""Reads a QDQ file's pairs of QuantizeLinear and DequantizeLinear as `quantise` nodes.

These rules are not the simplifier's: a runtime finds its integer kernels by where the pairs stand,
so a file that is only simplified keeps them all.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from cocolab.graph.folding import fold_constants
from cocolab.graph.graph import Graph
from cocolab.graph.operators import suits_a_kernel
from cocolab.graph.operators.elementwise import is_a_scale
from cocolab.graph.rewriting.engine import rewrite
from cocolab.graph.rewriting.rule import Rule
from cocolab.graph.value import Value

Rewriter = Callable[[Value], Value | None]

QUANTIZE, DEQUANTIZE = "onnx.QuantizeLinear", "onnx.DequantizeLinear"
# Each picks among its input's values and bounds of its own, so rounding may come before or after.
COMMUTING = ("clamp", "max_pool2d", "reshape", "transpose", "slice")
_BETWEEN = ("cast", "reshape", "minimum", "onnx.Clip")


class _ByOperator(Rule):
    """A function for each of some operators, as one rule."""

    built_in, exact = True, False

    def __init__(self, name: str, functions: Mapping[str, Rewriter]) -> None:
        self.name, self._functions = name, functions

    def looks_at(self, op: str) -> bool:
        return op in self._functions

    def apply(self, value: Value) -> Value | None:
        return self._functions[value.op](value)


def rewritten(graph: Graph, name: str, functions: Mapping[str, Rewriter]) -> Graph:
    """Apply each operator's function until none fits, with nothing put on record."""
    if not any(node.op in functions for node in graph.nodes):
        return graph
    result = rewrite(graph, [_ByOperator(name, functions)], fast_math=True)
    return replace(result, rewrites=graph.rewrites)


def with_roundings(graph: Graph) -> Graph:
    """Give a bound graph `quantise` nodes for its activations, and floats for its weights."""
    if not any(node.op == DEQUANTIZE for node in graph.nodes):
        return graph
    return rewritten(fold_constants(graph, weights=False), "read_qdq", {DEQUANTIZE: _dequantised})


def without_needless_roundings(graph: Graph) -> Graph:
    """Round once where a file rounds both before and after a ReLU, a max pool or a move."""
    return rewritten(graph, "round_once", {"quantise": _rounded_once})


def _dequantised(value: Value) -> Value | None:
    if all(operand.is_constant for operand in value.operands):
        weight = value.run([operand.tensor for operand in value.operands])
        return Value.constant(weight, value.argument("x").name.removesuffix("_quantized"))
    codes, bounds = _before_clips(value.argument("x"))
    if codes.op != QUANTIZE or codes.dtype not in (torch.uint8, torch.int8):
        return None
    x, ours, theirs = codes.argument("x"), _levels(codes, "y"), _levels(value, "x")
    if not (ours and theirs and all(map(torch.equal, ours, theirs)) and suits_a_kernel(x.type)):
        return None
    (scales, zero_points), lowest = ours, torch.iinfo(codes.dtype).min
    if scales.numel() > 1:
        return None if bounds else _by_channel(x, scales, zero_points - lowest)
    scale, zero_point = float(scales), int(zero_points)
    if not is_a_scale(scale):
        return None
    for op, bound in reversed(bounds):
        end = (bound.float() - zero_point) * scale
        if end.ndim:
            x = Value.of(op, x, Value.constant(end))
        else:  # which a layer's epilogue can take over
            ends = (-math.inf, float(end)) if op == "minimum" else (float(end), math.inf)
            x = Value.of("clamp", x, clamp=ends)
    return Value.of("quantise", x, scale=scale, zero_point=zero_point - lowest)


def _before_clips(codes: Value) -> tuple[Value, list[tuple[str, Tensor]]]:
    """Look past what changes nothing, and past bounds on the codes, as for fewer than 8 bits."""
    bounds = []
    while codes.op in _BETWEEN and codes.operands[0].type == codes.type:
        if not all(operand.is_constant for operand in codes.operands[1:]):
            break
        if codes.op == "onnx.Clip":
            ends = ("minimum", codes.argument("max")), ("maximum", codes.argument("min"))
            bounds += [(op, end.tensor) for op, end in ends if end]
        elif codes.op == "minimum":
            bounds.append((codes.op, codes.operands[1].tensor))
        codes = codes.operands[0]
    return codes, bounds


def _levels(call: Value, prefix: str) -> tuple[Tensor, Tensor] | None:
    """A call's scales and zero points, fit to broadcast, if they are constants."""
    scale, zero_point = (call.argument(f"{prefix}_{name}") for name in ("scale", "zero_point"))
    are_fixed = all(each.is_constant for each in (scale, zero_point) if each)
    if not are_fixed or scale.dtype != torch.float32 or scale.rank > 1:
        return None
    if call.attrs.get("block_size") or call.attrs.get("precision"):
        return None
    zero_points = zero_point.tensor if zero_point else torch.zeros_like(scale.tensor)
    axes_after = call.rank - 1 - call.attrs.get("axis", 1) % call.rank if scale.type.size > 1 else 0
    shape = (-1, *[1] * axes_after)
    scales, zero_points = torch.broadcast_tensors(scale.tensor, zero_points.float())
    return scales.reshape(shape), zero_points.reshape(shape)


def _by_channel(x: Value, scales: Tensor, zero_points: Tensor) -> Value:
    """Write levels for each channel as one set of levels between two scalings."""
    usual = zero_points.median()
    units, shifts = Value.constant(scales), Value.constant(zero_points - usual)
    is_shifted = bool(shifts.tensor.any())
    steps = x / units + shifts if is_shifted else x / units
    steps = Value.of("quantise", steps, scale=1.0, zero_point=int(usual))
    return (steps - shifts if is_shifted else steps) * units


def _rounded_once(value: Value) -> Value | None:
    between, source = [], value.operands[0]
    while source.op in COMMUTING and not source.is_shared:
        between.append(source)
        source = source.operands[0]
    if source.op != "quantise" or source.attrs != value.attrs:
        return None
    if source.is_shared:  # it stays, and so this one goes
        return value.operands[0] if all(map(_keeps_levels, between)) else None
    result = source.operands[0]
    for each in (*reversed(between), value):
        result = each.on(result)
    return result


def _keeps_levels(value: Value) -> bool:
    return all(end == 0 or math.isinf(end) for end in value.attrs.get("clamp", ()))
