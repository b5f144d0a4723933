"""Arranges a graph's roundings as runtimes want them: integer weights, and a pair after a layer.

Only `_with_rounded_results` changes the answer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cocolab.compiler.calibration.running import Runner, types_of
from cocolab.compiler.calibration.samples import Inputs
from cocolab.compiler.passes.editor import Editor
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.calls.references.dtypes import saturated
from cocolab.graph.operators import UNBOUNDED
from cocolab.graph.rewriting.roundings import (
    COMMUTING,
    DEQUANTIZE,
    QUANTIZE,
    rewritten,
    with_roundings,
)
from cocolab.graph.rewriting.rules.layers import fold_scale
from cocolab.graph.to_onnx.writing import USUAL_OPSET
from cocolab.graph.value import Value
from cocolab.storage.integers import Levels, exact_filters
from cocolab.support.progress import track

_LARGEST_BIAS = 2**30  # in units of a sum, since a runtime adds it as an int32
_SAME_GAINS = 1e-6


def in_integer_form(graph: Graph, data: Sequence[Inputs]) -> Graph:
    graph = rewritten(with_roundings(graph), "move_gains", {"mul": _gains_moved_back})
    graph = rewritten(graph, "round_early", {"quantise": _rounded_at_its_layer})
    graph = _with_rounded_results(graph, data) if data else graph
    graph = rewritten(graph, "store_codes", dict.fromkeys(("conv2d", "linear"), _with_codes))
    # Not every runtime can clip codes, so only a file that is meant for ONNX Runtime asks it to.
    return rewritten(graph, "clip_codes", {"quantise": _clipped_as_codes}) if data else graph


def _gains_moved_back(product: Value) -> Value | None:
    """Move a gain for each channel towards the layer that made them, and into its weights."""
    x, gains = product.operands
    if not gains.is_constant or x.type != product.type or not (gains.tensor > 0).all():
        return None
    if (gains.tensor - 1).abs().max() < _SAME_GAINS:  # a residual's, undone and done again
        return x
    if x.is_shared:
        return None
    if x.op == "mul" and x.operands[1].is_constant:
        return x.operands[0] * Value.constant(x.operands[1].tensor * gains.tensor, gains.name)
    if x.op == "add" and x.operands[0].type == x.operands[1].type:
        return x.on(*(addend * gains for addend in x.operands))
    if x.op == "max_pool2d" and gains.shape[-2:] == (1, 1):
        return x.on(x.operands[0] * gains)
    if x.op == "clamp" and x.attrs["clamp"][0] == 0:
        rectified, top = x.on(x.operands[0] * gains, clamp=(0.0, math.inf)), x.attrs["clamp"][1]
        tops = Value.constant(gains.tensor * top, "tops")
        return rectified if math.isinf(top) else Value.of("minimum", rectified, tops)
    return fold_scale(product)


def _rounded_at_its_layer(value: Value) -> Value | None:
    """Drop a clamp that the levels imply. Round before any other too, and before a max pool."""
    (x,), (lowest, highest) = value.operands, Levels(**value.attrs).ends
    if (bounds := _bounds(x)) and bounds[0] <= lowest and highest <= bounds[1]:
        return value.on(x.operands[0])
    source = x
    while (source.op in COMMUTING or _bounds(source)) and not source.is_shared:
        source = source.operands[0]
    if source is x or source.op not in ("conv2d", "add") or source.is_shared:
        return None
    return value.on(x.on(value.on(x.operands[0]), *x.operands[1:]))


def _bounds(value: Value) -> tuple[float, float] | None:
    """The span of the values that a clamp lets through in every channel."""
    if value.op == "minimum" and value.operands[1].is_constant:
        is_in_place = value.type == value.operands[0].type
        return (-math.inf, float(value.operands[1].tensor.min())) if is_in_place else None
    return value.attrs["clamp"] if value.op == "clamp" else None


def _with_rounded_results(graph: Graph, data: Sequence[Inputs]) -> Graph:
    """Round the results that int8 convolutions leave as floats, to their range on the data."""
    editor, readers = Editor(graph), graph.readers()

    def gives_floats(node: Node) -> bool:
        is_rounded = [reader.op for reader in readers[node.name]] == ["quantise"]
        return not is_rounded and editor.made_by(node.inputs[0], "quantise") is not None

    ends = {n.name: (0.0, 0.0) for n in graph.nodes if n.op == "conv2d" and gives_floats(n)}
    runner = lru_cache(maxsize=1)(lambda types: Runner(replace(graph, traced=None).bind(types)))
    for inputs in track(data, "Finding the results' ranges"):
        for node, _, result in runner(types_of(inputs))(inputs):
            if node.name in ends:
                seen = *ends[node.name], *map(float, result.nan_to_num(0, 0, 0).aminmax())
                ends[node.name] = min(seen), max(seen)
    for node in (node for node in editor if node.name in ends):
        after = readers[node.name]
        is_clamped = [each.op for each in after] == [
            "clamp"
        ] and node.name not in graph.output_names
        low, high = np.clip(ends[node.name], *after[0].attrs["clamp"] if is_clamped else UNBOUNDED)
        levels = Levels.spanning(min(low, 0), max(high, 0))
        attrs = {"scale": levels.scale, "zero_point": levels.zero_point}
        editor.replaced(Node(node.name, "quantise", (editor.emit_like(node),), attrs))
    return editor.finished()


def _with_codes(layer: Value) -> Value | None:
    """Store the weight of a layer on rounded inputs as int8, if that is what it holds."""
    x, weight, *bias = layer.operands
    if x.op != "quantise" or not all(each.is_constant for each in (weight, *bias)):
        return None
    if (found := exact_filters(weight.tensor.numpy(), tuple(range(1, weight.rank)))) is None:
        return None
    codes, scales = map(torch.from_numpy, found)
    if layer.op == "linear":
        if x.rank == 2:  # ONNX Runtime would join a MatMul and its bias as a Gemm of floats
            product = layer.on(x, _dequantised(weight, codes, scales, axis=0))
        else:
            product = x @ _dequantised(weight, codes.T, scales, axis=1)
            product.layer = layer.layer
        return product + bias[0] if bias else product
    if bias:  # only a filter that has been switched off gets a larger scale
        least = bias[0].tensor.abs().view_as(scales) / (x.attrs["scale"] * _LARGEST_BIAS)
        scales = scales.maximum(least)
        codes = (weight.tensor / scales).round().to(torch.int8)
    return layer.on(x, _dequantised(weight, codes, scales, axis=0), *bias)


def _dequantised(weight: Value, codes: Tensor, scales: Tensor, axis: int) -> Value:
    name = weight.name.partition("~")[0]
    arguments = {
        "x": Value.constant(codes.contiguous(), f"{name}_quantized"),
        "x_scale": Value.constant(scales.flatten(), f"{name}_scale"),
        "x_zero_point": Value.constant(codes.new_zeros(scales.numel()), f"{name}_zero_point"),
    }
    return _call(DEQUANTIZE, weight, TensorType(tuple(codes.shape)), axis=axis, **arguments)


def _clipped_as_codes(value: Value) -> Value | None:
    """Do a ReLU6 between two roundings on the codes, so that it needs no floats."""
    (clip,), levels = value.operands, Levels(**value.attrs)
    if (bounds := _bounds(clip)) is None or bounds[0] > levels.ends[0]:
        return None
    if (before := clip.operands[0]).op != "quantise" or before.attrs != value.attrs:
        return None
    tops = clip.operands[1].tensor if clip.op == "minimum" else torch.tensor(bounds[1])
    highest = saturated((tops / levels.scale).round() + levels.zero_point, torch.uint8)
    scale = value.number(levels.scale)
    zero = Value.constant(torch.tensor(levels.zero_point, dtype=torch.uint8))
    kind = replace(value.type, dtype=torch.uint8)
    codes = _call(QUANTIZE, value, kind, x=before.operands[0], y_scale=scale, y_zero_point=zero)
    codes = Value.of("minimum", codes, Value.constant(highest, "tops"))
    return _call(DEQUANTIZE, value, value.type, x=codes, x_scale=scale, x_zero_point=zero)


def _call(op: str, beside: Value, kind: TensorType, **arguments: Any) -> Value:
    common = {"opset": beside.dag.opset or USUAL_OPSET, "outputs": 1}
    return Value.call(op, arguments | common, kind)
