"""Turns ONNX operators into cocolab's own, where every attribute is understood."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cocolab.errors import InputError
from cocolab.graph import sizes
from cocolab.graph.calls.onnx_calls import DTYPES
from cocolab.graph.operators import ELEMENTWISE, suits_a_kernel
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.recognition.shape_arithmetic import KnownValues
from cocolab.graph.sizes import Size, Undecided
from cocolab.graph.value import Value
from cocolab.graph.windows import Window

_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"


class Call:
    """Reads an argument in one way, whether the opset has it as an attribute or as an input."""

    def __init__(self, value: Value, knowledge: KnownValues) -> None:
        self.value, self.knowledge = value, knowledge

    def __getitem__(self, argument: str) -> Any:
        return self.value.argument(argument)

    @property
    def x(self) -> Value:
        return self.value.operands[0]

    def numbers(self, argument: str, default: Any = None) -> Any:
        if self[argument] is None:
            return default
        if (numbers := self.knowledge.numbers(self[argument])) is None:
            raise Undecided(f"{argument} is computed as the network runs")
        return numbers

    def number(self, argument: str, default: Any = None) -> Any:
        (number,) = self.numbers(argument, [default])
        return number

    def axes(self, argument: str, rank: int, default: Any = None) -> list[int]:
        axes = list(self.numbers(argument, default))
        if not all(type(axis) is int and -rank <= axis < rank for axis in axes):
            raise Undecided("there is no such axis")
        return [axis % rank for axis in axes]

    def becomes(self, op: str, **attrs: Any) -> Value:
        return Value.of(op, *self.value.operands, layer=self.value.as_node().label, **attrs)


def recognise(value: Value, knowledge: KnownValues) -> Value | None:
    """The call in cocolab's operators. One that is wrong stays as it is, and fails when it runs."""
    kind, call, own = value.op.removeprefix("onnx."), Call(value, knowledge), None
    if value.attrs["outputs"] > 1:
        return None
    with contextlib.suppress(Undecided):
        alike = len({operand.dtype for operand in value.operands}) == 1
        fits = all(suits_a_kernel(operand.type) for operand in value.operands)
        if kind in _LAYERS and (fits or (kind == "BatchNormalization" and alike)):
            own = _LAYERS[kind](call)
        elif kind in _OTHERS:
            with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
                own = _OTHERS[kind](call)
    if own is not None and own.dag is None:
        own.layer = value.layer
    return own


def without_idle_parts(value: Value) -> Value:
    """Drop a recurrent layer's first states if they are zeros, which it starts from unasked."""
    states = [name for name in ("initial_h", "initial_c") if _is_zeros(value.argument(name))]
    if not states:
        return value
    plain = value.with_arguments(**dict.fromkeys(states))
    plain.name = value.name
    return plain


def _is_zeros(value: Value | None) -> bool:
    while value is not None and value.op in ("expand", "reshape", "slice"):
        value = value.operands[0]
    return (
        value is not None
        and value.is_constant
        and not (value.tensor.any() or value.tensor.signbit().any())
    )


def geometry(call: Call, taps: list[int]) -> dict[str, Any]:
    """Stride, dilation and padding: all the starts, and then all the ends."""
    count, mode = len(taps), call["auto_pad"]
    stride, dilation = (call[name] or [1] * count for name in ("strides", "dilations"))
    padding = call["pads"] if call["pads"] and mode != "VALID" else [0] * 2 * count
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        windows = map(Window, taps, stride, dilation)
        totals = [
            window.span(-(-side // window.stride)) - side
            for window, side in zip(windows, call.x.shape[2:], strict=True)
        ]
        if not all(isinstance(total, int) for total in totals):
            raise Undecided("the padding depends on the picture's size")
        if min(totals) < -1:
            raise Undecided("runtimes differ on where the windows then lie")
        totals = [max(total, 0) for total in totals]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        padding = less + more if mode == "SAME_UPPER" else more + less
    return {"stride": tuple(stride), "padding": tuple(padding), "dilation": tuple(dilation)}


def _convolution(call: Call) -> Value | None:
    if call["W"].rank != 4 or not call["W"].type.is_static:
        return None
    return call.becomes("conv2d", groups=call["group"], **geometry(call, call["W"].shape[2:]))


def _gemm(call: Call) -> Value | None:
    a, b, c = call["A"], call["B"], call["C"]
    if a.rank != 2 or b.rank != 2:
        return None
    a = a.flipped() if call["transA"] else a
    weight = b if call["transB"] else b.flipped()
    if c is not None and call["beta"] != 1:
        c = c * c.number(call["beta"]) if call["beta"] else None
    label = call.value.as_node().label
    if c is not None and call["alpha"] == 1 and c.shape in (weight.shape[:1], (1, weight.shape[0])):
        bias = c if c.rank == 1 else c.reshape(weight.shape[0])
        return Value.of("linear", a, weight, bias, layer=label)
    product = Value.of("linear", a, weight, layer=label)
    product = product if call["alpha"] == 1 else product * product.number(call["alpha"])
    return product if c is None else product + c


def _batch_norm(call: Call) -> Value | None:
    if call["training_mode"] or call["spatial"] == 0 or call.x.rank < 2:
        return None
    return call.becomes("batch_norm", eps=call["epsilon"])


def _pool(call: Call, op: str, **attrs: Any) -> Value | None:
    taps = tuple(call["kernel_shape"])
    if len(taps) != 2:
        return None
    attrs |= geometry(call, list(taps))
    padding, ceil_mode = attrs["padding"], bool(call["ceil_mode"])
    as_torch_pads = padding[:2] == padding[2:] and all(2 * padding[n] <= taps[n] for n in (0, 1))
    if not as_torch_pads or (op == "avg_pool2d" and attrs["dilation"] != (1, 1)):
        return None
    if ceil_mode and call["auto_pad"] != "NOTSET":
        return None
    return call.becomes(op, taps=taps, ceil_mode=ceil_mode, **attrs)


def _global_pool(call: Call) -> Value | None:
    return call.becomes("adaptive_avg_pool2d", size=(1, 1)) if call.x.rank == 4 else None


def _mean(call: Call) -> Value | None:
    """Recognise a mean over rows and columns, which is how exporters spell a global pool."""
    if call.x.rank != 4 or not call["keepdims"] or not suits_a_kernel(call.x.type):
        return None
    is_pool = sorted(call.axes("axes", 4, [])) == [2, 3]
    return Value.of("adaptive_avg_pool2d", call.x, size=(1, 1)) if is_pool else None


def _elementwise(op: str) -> Callable[[Call], Value]:
    return lambda call: Value.of(op, *call.value.operands)


def _folded(op: str) -> Callable[[Call], Value | None]:
    """Chain an operator over all the inputs, as ONNX's Sum, Max and Min take any number."""

    def recogniser(call: Call) -> Value | None:
        operands = call.value.operands
        join = functools.partial(Value.of, op)
        return functools.reduce(join, operands) if len(operands) <= 2 else None

    return recogniser


def _clip(call: Call) -> Value | None:
    low, high = call.number("min", -math.inf), call.number("max", math.inf)
    return Value.of("clamp", call.x, clamp=(float(low), float(high))) if low <= high else None


def _power(call: Call) -> Value | None:
    if not call.x.dtype.is_floating_point or call["Y"].rank > call.x.rank:
        return None
    return Value.of("pow", call.x, exponent=float(call.number("Y")))


def _unchanged(call: Call) -> Value | None:
    if call.number("training_mode"):
        return None
    with contextlib.suppress(Undecided):
        return call.x.reshape(*call.x.shape)
    return call.x


def target_shape(call: Call) -> tuple[Any, ...]:
    """Work out the shape of a Reshape, where 0 copies a size and -1 takes what is left."""
    shape, source = call.numbers("shape"), call.x.shape
    if not call["allowzero"]:
        if 0 in shape[len(source) :]:
            raise InputError("it copies a size that is not there")
        shape = [source[n] if side == 0 else side for n, side in enumerate(shape)]
    for side in shape:
        # In earnest, a size that is 0 here is 0 in the source too. Otherwise it would mean a copy.
        is_plain = isinstance(side, Size) and side.is_polynomial and side not in source
        if is_plain and not call["allowzero"] and sizes.product(source) % side != 0:
            raise Undecided("a size may turn out to be 0 or -1")
    if shape.count(-1) != 1:
        return tuple(shape)
    known, unshared = [side for side in shape if side != -1], list(source)
    for side in [side for side in known if side != 0]:
        if side in unshared:  # it cancels, though it may be no simple product
            known.remove(side)
            unshared.remove(side)
    rest = sizes.product(unshared) // sizes.product(known)
    return tuple(rest if side == -1 else side for side in shape)


def _flatten(call: Call) -> Value:
    shape, axis = call.x.shape, call["axis"]
    return call.x.reshape(sizes.product(shape[:axis]), sizes.product(shape[axis:]))


def _squeeze(call: Call) -> Value:
    shape = call.x.shape
    axes = call.axes("axes", len(shape), [])
    if not axes:
        axes = [axis for axis, side in enumerate(shape) if sizes.equal(side, 1)]
    return call.x.reshape(*(side for axis, side in enumerate(shape) if axis not in axes))


def _unsqueeze(call: Call) -> Value:
    shape = list(call.x.shape)
    for axis in sorted(call.axes("axes", len(shape) + len(call.numbers("axes")))):
        shape.insert(axis, 1)
    return call.x.reshape(*shape)


def _slice(call: Call) -> Value | None:
    starts, ends, index = call.numbers("starts"), call.numbers("ends"), [WHOLE] * call.x.rank
    axes, steps = call.axes("axes", call.x.rank, range(len(starts))), call.numbers("steps")
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        index[axis] = _near(start), None if _near(end) == _FAR else _near(end), _near(step)
    return Value.of("slice", call.x, index=tuple(index))


def _near(position: sizes.Dim) -> sizes.Dim:
    return max(-_FAR, min(position, _FAR)) if isinstance(position, int) else position


def _gather(call: Call) -> Value | None:
    if call["indices"].rank:
        return None
    (axis,), position = call.axes("axis", call.x.rank), call.number("indices")
    return call.x.along(axis, position)


def _item(call: Call) -> Value | None:
    """Pick an item of a sequence that was only just made, as exporters spell a split."""
    made, position = Call(call.x, call.knowledge), call.number("position")
    if call.x.op == "onnx.SequenceConstruct":
        return call.x.operands[position] if type(position) is int else None
    if call.x.op != "onnx.SplitToSequence" or type(position) is not int or position < 0:
        return None
    (axis,), lengths = made.axes("axis", made.x.rank), made.numbers("split", [1])
    if made["split"] is None or not made["split"].rank:  # then it is the length of every piece
        lengths = lengths * (position + 1)
    start = sum(lengths[:position])
    keeps_axis = made["split"] is not None or made["keepdims"]
    entry = (start, start + lengths[position], 1) if keeps_axis else position
    return made.x.along(axis, entry)


def pad_widths(call: Call) -> tuple[tuple[Any, Any], ...]:
    pads, axes = call.numbers("pads"), call.axes("axes", call.x.rank, range(call.x.rank))
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return tuple(widths.get(axis, (0, 0)) for axis in range(call.x.rank))


def _pad(call: Call) -> Value | None:
    widths = pad_widths(call)
    if call["mode"] != "constant" and set(widths) != {(0, 0)}:
        return None
    value = call.number("constant_value", call.number("value", 0))
    return Value.of("pad", call.x, widths=widths, value=value)


def _filled(call: Call) -> Value:
    value = torch.zeros(()) if call["value"] is None else call["value"].reshape(())
    return Value.of("expand", Value.constant(value), shape=tuple(call.numbers("input")))


def _cast(call: Call) -> Value | None:
    dtype = call["target_type"].dtype if call["to"] is None else DTYPES.get(call["to"])
    return Value.of("cast", call.x, dtype=dtype)


_LAYERS: dict[str, Callable[[Call], Value | None]] = {
    "Conv": _convolution,
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "MaxPool": lambda call: _pool(call, "max_pool2d"),
    "AveragePool": lambda call: _pool(
        call, "avg_pool2d", count_padding=bool(call["count_include_pad"])
    ),
    "GlobalAveragePool": _global_pool,
}
_OTHERS: dict[str, Callable[[Call], Value | None]] = {
    **{operator.onnx: _elementwise(op) for op, operator in ELEMENTWISE.items()},
    "Sum": _folded("add"),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Relu": lambda call: Value.of("clamp", call.x, clamp=(0.0, math.inf)),
    "Clip": _clip,
    "Pow": _power,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "MatMul": lambda call: call["A"] @ call["B"],
    **dict.fromkeys(("Identity", "Dropout"), _unchanged),
    "Reshape": lambda call: call.x.reshape(*target_shape(call)),
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda call: call.x.permute(*call["perm"] or reversed(range(call.x.rank))),
    "Slice": _slice,
    "Gather": _gather,
    "Split": _unchanged,  # into one part, as it has one output
    "ReduceMean": _mean,
    "SequenceAt": _item,
    "Concat": lambda c: Value.of("concat", *c.value.operands, axis=c.axes("axis", c.x.rank)[0]),
    "Expand": lambda call: Value.of("expand", call.x, shape=tuple(call.numbers("shape"))),
    "ConstantOfShape": _filled,
    "Pad": _pad,
}
