"""Turns calls into torch into cocolab's own operators, where every attribute is understood."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cocolab.errors import InputError
from cocolab.graph.calls import torch_calls
from cocolab.graph.node import TensorType
from cocolab.graph.operators import ELEMENTWISE, suits_a_kernel
from cocolab.graph.sizes import Size, Undecided
from cocolab.graph.value import Value
from cocolab.graph.windows import Pair


class Call:
    def __init__(self, value: Value, result_type: Callable[[], Any]) -> None:
        self.value, self._result_type = value, result_type
        self.label = value.as_node().label

    def __getitem__(self, argument: str) -> Any:
        return self.value.argument(argument)

    @property
    def result(self) -> TensorType:
        if not isinstance(kind := self._result_type(), TensorType):
            raise Undecided("the result's shape is not known")
        return kind

    def whole(self, argument: str) -> Any:
        """A whole number or a `Size`, rather than one that is computed as the network runs."""
        if not isinstance(number := self[argument], int | Size):
            raise Undecided(f"{argument} is not known")
        return number

    def axis(self, argument: str, rank: int | None = None) -> int:
        rank = self["self"].rank if rank is None else rank
        if not -rank <= self.whole(argument) < rank:
            raise Undecided("there is no such axis")
        return self[argument] % rank

    def pair(self, argument: str) -> Pair:
        value = self[argument]
        values = list(value) if isinstance(value, Sequence) else [value]
        if any(isinstance(number, Size | Value) for number in values):
            raise Undecided(f"{argument} is not known")
        if len(values) not in (1, 2) or any(type(number) is not int for number in values):
            raise InputError(f"Layer {self.label!r} has a {argument} of {value!r}.")
        return values[0], values[-1]

    def becomes(self, op: str, *arguments: str, **attrs: Any) -> Value:
        operands = (self[name] for name in arguments if self[name] is not None)
        return Value.of(op, *operands, layer=self.label, **attrs)


Recogniser = Callable[[Call], Value | None]


def recognise(value: Value, result_type: Callable[[], Any]) -> Value | None:
    """The call as one of cocolab's operators. `result_type` is slow, so it is asked at need."""
    kind = value.op.split(".")[1] if value.op.startswith("aten.") else ""
    kind = _SYNONYMS.get(kind, kind)
    call, types = Call(value, result_type), [operand.type for operand in value.operands]
    if not all(isinstance(given, TensorType) for given in types):
        return None
    if _LAYERS.get(kind) in (_convolution, _linear) and len({t.dtype for t in types}) > 1:
        raise InputError(
            f"Layer {call.label!r} has weights of {types[1]}, but is given {types[0]}. "
            "Convert the input, or the network, to the other's type."
        )
    own = None
    with contextlib.suppress(Undecided):
        if kind == "batch_norm" or (kind in _LAYERS and all(map(suits_a_kernel, types))):
            own = _LAYERS[kind](call)
        elif kind in _OTHERS:
            with contextlib.suppress(InputError):  # torch promotes types, and takes odd shapes
                own = _OTHERS[kind](call)
    if own is not None and own.dag is None:
        own.layer = value.layer
    return own


def _convolution(call: Call) -> Value | None:
    weight = call["weight"].shape
    if len(weight) != 4 or call["input"].rank != 4 or call["transposed"]:
        return None
    dilation = call.pair("dilation")
    if call["padding"] == "same":
        rows, cols = (step * (taps - 1) for step, taps in zip(dilation, weight[2:], strict=True))
        padding = (rows // 2, cols // 2, rows - rows // 2, cols - cols // 2)
    else:
        padding = (0, 0, 0, 0) if call["padding"] == "valid" else call.pair("padding") * 2
    geometry = {"stride": call.pair("stride"), "padding": padding, "dilation": dilation}
    if not call["weight"].type.is_static:
        return None
    return call.becomes("conv2d", "input", "weight", "bias", groups=call["groups"], **geometry)


def _linear(call: Call) -> Value | None:
    weight, bias = call["weight"].shape, call["bias"]
    if len(weight) != 2 or not call["input"].rank or (bias and bias.shape != weight[:1]):
        return None
    return call.becomes("linear", "input", "weight", "bias")


def _batch_norm(call: Call) -> Value | None:
    mean, variance = call["running_mean"], call["running_var"]
    if call["training"] or mean is None or variance is None:
        return None
    if len({operand.dtype for operand in call.value.operands}) > 1:
        return None
    scale = call["weight"] or Value.constant(torch.ones(mean.shape, dtype=mean.dtype))
    shift = call["bias"] or Value.constant(torch.zeros(mean.shape, dtype=mean.dtype))
    operands = call["input"], scale, shift, mean, variance
    return Value.of("batch_norm", *operands, layer=call.label, eps=float(call["eps"]))


def _pool(call: Call, op: str, **attrs: Any) -> Value | None:
    if call["self"].rank != 4:
        return None
    taps = call.pair("kernel_size")
    stride = call.pair("stride") if call["stride"] else taps
    geometry = {"taps": taps, "stride": stride, "padding": call.pair("padding") * 2}
    return call.becomes(op, "self", ceil_mode=bool(call["ceil_mode"]), **geometry, **attrs)


def _average_pool(call: Call) -> Value | None:
    if call["divisor_override"] is not None:
        return None
    return _pool(call, "avg_pool2d", dilation=(1, 1), count_padding=bool(call["count_include_pad"]))


def _adaptive_pool(call: Call) -> Value | None:
    size = call.pair("output_size")
    if call["self"].rank != 4 or min(size) < 1:
        return None
    return call.becomes("adaptive_avg_pool2d", "self", size=size)


def _mean(call: Call) -> Value | None:
    axes = sorted(axis % 4 for axis in call["dim"] or ())
    if call["self"].rank != 4 or axes != [2, 3] or not call["keepdim"] or call["dtype"]:
        return None
    return call.becomes("adaptive_avg_pool2d", "self", size=(1, 1))


def _clamp(low_name: str, high_name: str) -> Recogniser:
    def recogniser(call: Call) -> Value | None:
        low = -math.inf if call[low_name] is None else call[low_name]
        high = math.inf if call[high_name] is None else call[high_name]
        if not (isinstance(low, int | float) and isinstance(high, int | float) and low <= high):
            return None
        return call.becomes("clamp", "self", clamp=(float(low), float(high)))

    return recogniser


def _arithmetic(op: str, *arguments: str) -> Recogniser:
    def recogniser(call: Call) -> Value | None:
        if call["alpha"] not in (None, 1) or call["rounding_mode"] or not call.value.operands:
            return None
        like = max(call.value.operands[::-1], key=lambda x: x.dtype.is_floating_point)
        return Value.of(op, *(_as_value(call[name], like) for name in arguments))

    return recogniser


def _as_value(operand: Any, like: Value) -> Value:
    """A Python number becomes a constant, where torch would first give it that type too."""
    if isinstance(operand, Value):
        is_a_count = operand.type == TensorType((), torch.int64) and like.dtype == torch.float32
        return Value.of("cast", operand, dtype=like.dtype) if is_a_count else operand
    if like.dtype in (torch.float32, torch.float64) and type(operand) in (int, float):
        return Value.constant(torch.tensor(operand, dtype=torch.float64).to(like.dtype))
    if like.dtype in (torch.int32, torch.int64) and type(operand) is int and abs(operand) < 2**31:
        return like.number(operand)
    raise Undecided("torch would work in another type")


def _power(call: Call, exponent: Any) -> Value | None:
    x = call["self"]
    if not isinstance(x, Value) or type(exponent) not in (int, float):
        return None
    keeps_type = x.dtype.is_floating_point or (type(exponent) is int and exponent >= 0)
    return call.becomes("pow", "self", exponent=exponent) if keeps_type else None


def _reshape(call: Call, **attrs: Any) -> Value | None:
    if call["train"]:
        return None
    source, result = call["self"] or call["input"], call.result
    if result.dtype != source.dtype:
        return Value.of("cast", source, dtype=result.dtype)
    if call["memory_format"] == torch.contiguous_format:
        attrs["contiguous"] = True
    return Value.of("reshape", source, shape=result.shape, **attrs)


def _transpose(call: Call) -> Value | None:
    """Recognise a transpose. torch tells the order, on a tensor whose sides all differ."""
    x = call["self"]
    labelled = TensorType(tuple(range(2, 2 + x.rank)), x.dtype)
    result = torch_calls.result_type(call.value.as_node(), [labelled])
    if result is None or x.dtype.is_complex:  # some of these conjugate too
        return None
    return x.permute(*(side - 2 for side in result.shape))


def _repeat(call: Call) -> Value | None:
    """Recognise a repeat along axes of one, as a broadcast that is then written out."""
    x, shape = call["self"], call.result.shape
    if any(old not in (1, new) for old, new in zip(x.shape[::-1], shape[::-1], strict=False)):
        return None
    return Value.of("reshape", Value.of("expand", x, shape=shape), shape=shape, contiguous=True)


def _indexed(call: Call, entry: Any) -> Value:
    return call["self"].along(call.axis("dim"), entry)


def _slice(call: Call) -> Value:
    start = 0 if call["start"] is None else call.whole("start")
    stop = None if call["end"] in (None, 2**63 - 1) else call.whole("end")
    return _indexed(call, (start, stop, call.whole("step")))


def _narrow(call: Call) -> Value | None:
    start = call.whole("start")
    return _indexed(call, (start, start + call.whole("length"), 1)) if start >= 0 else None


def _pad(call: Call) -> Value | None:
    x, last_first, value = call["self"], call["pad"], call["value"] or 0
    known = all(isinstance(width, int | Size) for width in last_first)
    is_constant = call["mode"] in (None, "constant") or set(last_first) == {0}
    if not is_constant or not known or not isinstance(value, int | float):
        return None
    widths = list(zip(last_first[::2], last_first[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (x.rank - len(widths)) + widths
    value = value if call["value"] is None else call["value"]
    return call.becomes("pad", "self", widths=tuple(widths), value=value)


def _concat(call: Call) -> Value | None:
    parts = [part for part in call["tensors"] if part.shape != (0,)]  # which fits any other
    if not parts or len({part.dtype for part in call["tensors"]}) > 1:
        return None
    return _joined(parts, call.axis("dim", parts[0].rank))


def _joined(parts: list[Value], axis: int) -> Value:
    return Value.of("concat", *parts, axis=axis)


def _expand(call: Call) -> Value:
    return call.becomes("expand", "self", shape=call.result.shape)


_LAYERS: dict[str, Recogniser] = {
    "conv2d": _convolution,
    "convolution": _convolution,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "max_pool2d": lambda call: _pool(call, "max_pool2d", dilation=call.pair("dilation")),
    "avg_pool2d": _average_pool,
    "adaptive_avg_pool2d": _adaptive_pool,
    "mean": _mean,
}
_REORDER_AXES = "permute transpose t numpy_T mT mH adjoint movedim moveaxis swapaxes swapdims"
_KEEP_THEIR_VALUES = """reshape flatten unflatten squeeze unsqueeze alias clone detach detach_
    lift_fresh_copy to _to_copy dropout feature_dropout alpha_dropout feature_alpha_dropout
    positive reshape_as type_as"""
_SYNONYMS = {
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "linalg_matmul": "matmul",
    "ravel": "flatten",
    **dict.fromkeys(("divide", "true_divide"), "div"),
    # On truths only, as cocolab's operators take nothing else.
    **dict.fromkeys(("bitwise_and", "__and__"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "__or__"), "logical_or"),
    "bitwise_not": "logical_not",
}

_OTHERS: dict[str, Recogniser] = {
    **{op: _arithmetic(op, *("self", "other")[: e.arity]) for op, e in ELEMENTWISE.items()},
    "rsub": _arithmetic("sub", "other", "self"),
    "where": _arithmetic("where", "condition", "self", "other"),
    "max": lambda call: call["other"] and call.becomes("maximum", "self", "other"),
    "min": lambda call: call["other"] and call.becomes("minimum", "self", "other"),
    "pow": lambda call: _power(call, call["exponent"]),
    "square": lambda call: _power(call, 2),
    "relu": lambda call: call.becomes("clamp", "self", clamp=(0.0, math.inf)),
    "relu6": lambda call: call.becomes("clamp", "self", clamp=(0.0, 6.0)),
    "hardtanh": _clamp("min_val", "max_val"),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), _clamp("min", "max")),
    "matmul": lambda call: call["self"] @ call["other"],
    **dict.fromkeys(("mm", "bmm"), lambda call: call["self"] @ call["mat2"]),
    "mv": lambda call: call["self"] @ call["vec"],
    **dict.fromkeys(_KEEP_THEIR_VALUES.split(), _reshape),
    "contiguous": lambda call: (
        _reshape(call) if call["memory_format"] else _reshape(call, contiguous=True)
    ),
    **dict.fromkeys(_REORDER_AXES.split(), _transpose),
    "repeat": _repeat,
    "hstack": lambda call: _joined(call["tensors"], min(call["tensors"][0].rank - 1, 1)),
    "vstack": lambda call: _joined(call["tensors"], 0) if call["tensors"][0].rank > 1 else None,
    "slice": _slice,
    "narrow": _narrow,
    "select": lambda call: _indexed(call, call.whole("index")),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expand),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
}
