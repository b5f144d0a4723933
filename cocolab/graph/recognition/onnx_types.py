"""The type that an ONNX operator gives: by `onnx`'s own rules, unless sizes are formulas."""

import contextlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from cocolab.graph import sizes
from cocolab.graph.calls.onnx_calls import DTYPES
from cocolab.graph.calls.onnx_protos import NUMBERS, node_proto, tensor_proto
from cocolab.graph.folding import LARGEST_SCRATCH
from cocolab.graph.node import Shape, TensorType
from cocolab.graph.operators import broadcast_shapes, is_elementwise
from cocolab.graph.recognition.onnx_operators import Call, geometry, pad_widths, target_shape
from cocolab.graph.recognition.shape_arithmetic import KnownValues
from cocolab.graph.sizes import Dim, Undecided
from cocolab.graph.value import Value
from cocolab.graph.windows import Window

_schema = cache(onnx.defs.get_schema)
_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def result_type(value: Value, knowledge: KnownValues) -> Any:
    """A `TensorType`, a list of them, or None if not even the number of dimensions is known."""
    if "captured" in value.attrs or not all(isinstance(v.type, TensorType) for v in value.operands):
        return None
    try:
        dtypes, shapes = _by_onnx(value, knowledge)
    except _FAILURES:  # if the node is wrong, it fails again when it runs, with a better message
        return None
    kind = value.op.removeprefix("onnx.")
    with contextlib.suppress(Undecided, ValueError, LookupError, ArithmeticError):
        if is_elementwise(value.as_node()):
            shapes = [broadcast_shapes(*(operand.shape for operand in value.operands))]
        elif kind in _SHAPES:
            shapes = [tuple(_SHAPES[kind](Call(value, knowledge)))] * len(shapes)
    if None in shapes or None in dtypes:
        return None
    types = list(map(TensorType, shapes, dtypes))
    return types if len(types) > 1 else types[0]


def _by_onnx(value: Value, knowledge: KnownValues) -> tuple[list[Any], list[Any]]:
    node, types, contents = value.as_node(), {}, {}
    symbols: dict[str, Dim] = {}
    for name, operand in zip(node.inputs, value.operands, strict=True):
        symbols |= {str(side): side for side in operand.shape if not isinstance(side, int)}
        sides = [side if isinstance(side, int) else str(side) for side in operand.shape]
        types[name] = onnx.helper.make_tensor_type_proto(NUMBERS[operand.dtype], sides)
        if isinstance(known := knowledge.of(operand), Tensor):
            contents[name] = tensor_proto(name, known)
    outputs = [f"result {n}" for n in range(value.attrs["outputs"])]
    proto, opset = node_proto(node, str, outputs), value.attrs["opset"]
    found = onnx.shape_inference.infer_node_outputs(
        _schema(proto.op_type, opset),
        proto,
        types,
        contents,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )

    def shape(name: str) -> Shape | None:
        if name not in found or not found[name].tensor_type.HasField("shape"):
            return None
        return tuple(
            side.dim_value
            if side.HasField("dim_value")
            else symbols.get(side.dim_param, sizes.unknown(f"{value.name}, {name}, axis {axis}"))
            for axis, side in enumerate(found[name].tensor_type.shape.dim)
        )

    numbers = [found[name].tensor_type.elem_type if name in found else 0 for name in outputs]
    return [DTYPES.get(number) for number in numbers], list(map(shape, outputs))


def _windows(call: Call, taps: Any) -> list[Window]:
    shared = geometry(call, taps)
    ends = shared["padding"][: len(taps)], shared["padding"][len(taps) :]
    return list(map(Window, taps, shared["stride"], shared["dilation"], *ends))


def _convolution(call: Call) -> list[Dim]:
    (samples, _, *sides), (filters, _, *taps) = call.x.shape, call["W"].shape
    return [samples, filters, *map(Window.positions, _windows(call, taps), sides)]


def _pool(call: Call) -> list[Dim]:
    """Infer the shape of a pool.

    Before opset 22, `onnx` counts a window that starts in the padding. No runtime does.
    """
    ceil_mode = bool(call["ceil_mode"]) and call["auto_pad"] in ("NOTSET", "VALID")
    pairs = zip(_windows(call, call["kernel_shape"]), call.x.shape[2:], strict=True)
    return [*call.x.shape[:2], *(w.positions(side, ceil_mode=ceil_mode) for w, side in pairs)]


def _range(call: Call) -> list[Dim]:
    start, limit, step = (call.number(name) for name in ("start", "limit", "delta"))
    if call.x.dtype.is_floating_point:
        if (count := math.ceil((limit - start) / step)) > LARGEST_SCRATCH:
            return [count]
        return list(call.value.run([call.knowledge.of(x) for x in call.value.operands]).shape)
    if not step > 0:
        raise Undecided("onnx knows better")
    return [sizes.larger((limit - start + step - 1) // step, 0)]


def _resize(call: Call) -> list[Dim]:
    """Infer the shape of a Resize.

    Runtimes scale a size in float32, and `onnx` in float64: 640 * 0.7 is 448 or 447.
    """
    shape, axes = list(call.x.shape), call.axes("axes", call.x.rank, range(call.x.rank))
    wanted = call.numbers("sizes")
    scales = [] if wanted else call.numbers("scales")
    keeps_aspect = wanted and call["keep_aspect_ratio_policy"] not in (None, "stretch")
    crops = scales and call["coordinate_transformation_mode"] == "tf_crop_and_resize"
    for axis, number in zip(axes, wanted or scales, strict=True):
        if keeps_aspect or crops or (scales and number % 1 and type(shape[axis]) is not int):
            shape[axis] = _unknown(call, axis)
        elif wanted or not number % 1:
            shape[axis] = number if wanted else shape[axis] * int(number)
        else:
            shape[axis] = int(np.float32(number) * np.float32(shape[axis]))
    return shape


def _unknown(call: Call, axis: int) -> Dim:
    return sizes.unknown(f"{call.value.name}, axis {axis}")


def _transposed_convolution(call: Call) -> list[Dim]:
    (samples, _, *sides), (_, filters, *taps) = call.x.shape, call["W"].shape
    count, made = len(taps), []
    strides, dilations = (call[name] or [1] * count for name in ("strides", "dilations"))
    pads, extras = call["pads"] or [0] * 2 * count, call["output_padding"] or [0] * count
    for axis, window in enumerate(map(Window, taps, strides, dilations)):
        full = window.span(sides[axis]) + extras[axis]
        if call["output_shape"]:
            made.append(call["output_shape"][axis - count])
        elif call["auto_pad"].startswith("SAME"):
            made.append(sizes.smaller(sides[axis] * window.stride, full))
        else:
            made.append(full - pads[axis] - pads[axis + count])
    return [samples, filters * call["group"], *made]


def _einsum(call: Call) -> list[Dim]:
    """Infer the shape of an Einsum.

    `onnx` takes a letter's size from its first use, even if that is a 1 to be broadcast.
    """
    terms, arrow, result = call["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        result = "." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    sides: dict[str, Shape] = {".": ()}
    for term, operand in zip(terms.split(","), call.value.operands, strict=True):
        rest, spare = operand.shape, operand.rank - len(term) + 1
        for letter in term:
            count = spare if letter == "." else 1
            sides[letter], rest = (
                broadcast_shapes(sides.get(letter, ()), rest[:count]),
                rest[count:],
            )
    return [side for letter in result for side in sides[letter]]


def _sliced(call: Call) -> list[Dim]:
    """Infer the shape of a Slice. In old opsets, `onnx` takes a free axis to keep its size."""
    if call.x.type.is_static:
        raise Undecided("onnx knows better")
    axes = list(range(call.x.rank))
    with contextlib.suppress(Undecided):
        axes = call.axes(
            "axes", call.x.rank, range(call["starts"].shape[0]) if call["steps"] else axes
        )
    return [_unknown(call, n) if n in axes else side for n, side in enumerate(call.x.shape)]


def _padded(call: Call) -> list[Dim]:
    return [side + sum(pair) for side, pair in zip(call.x.shape, pad_widths(call), strict=True)]


def _tiled(call: Call) -> list[Dim]:
    return [side * n for side, n in zip(call.x.shape, call.numbers("repeats"), strict=True)]


_SHAPES: dict[str, Callable[[Call], Any]] = {
    "Conv": _convolution,
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    "ConvTranspose": _transposed_convolution,
    "Einsum": _einsum,
    "Slice": _sliced,
    "Range": _range,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Reshape": target_shape,
    "Expand": lambda call: broadcast_shapes(call.x.shape, tuple(call.numbers("shape"))),
    "ConstantOfShape": lambda call: call.numbers("input"),
    "Pad": _padded,
    "Tile": _tiled,
}
