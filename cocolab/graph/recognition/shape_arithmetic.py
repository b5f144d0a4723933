"""Works out the small tensors from which an ONNX graph builds its shapes.

Sizes that are still symbols go through as formulas, in arrays of Python objects.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import sizes
from cocolab.graph.node import TensorType, is_static, leaves_of
from cocolab.graph.operators import is_random
from cocolab.graph.operators.movement import as_python_index
from cocolab.graph.sizes import Dim, Size, Undecided
from cocolab.graph.value import Value

MOST_ELEMENTS = 256
_HOLD_SIZES = (torch.int64, torch.int32)


class KnownValues:
    """The contents of each value that the shapes and the constants decide."""

    def __init__(self) -> None:
        self._contents: dict[Value, Any] = {}

    def of(self, value: Value) -> Tensor | np.ndarray | None:
        if value not in self._contents:
            self._contents[value] = None
            with contextlib.suppress(
                Undecided, InputError, IndexError, RuntimeError, ArithmeticError
            ):
                self._contents[value] = self._work_out(value)
        return self._contents[value]

    def numbers(self, argument: Any) -> list[Any] | None:
        """An argument as a flat list, whether this opset has it as an attribute or as an input."""
        if not isinstance(argument, Value):
            return argument if isinstance(argument, list | None) else [argument]
        contents = self.of(argument)
        return None if contents is None else contents.flatten().tolist()

    def folded(self, value: Value) -> Value:
        """A constant or formulas for a value of whole numbers that is known, and else the value."""
        contents = self.of(value)
        if contents is None or value.dag or value.op == "sizes" or value.dtype.is_floating_point:
            return value
        if isinstance(contents, Tensor):
            return Value.constant(contents)
        with contextlib.suppress(Undecided):
            formulas = tuple(contents.flatten().tolist())
            return Value.of("sizes", values=formulas, shape=value.shape, dtype=value.dtype)
        return value

    def _work_out(self, value: Value) -> Tensor | np.ndarray | None:
        kind = value.type
        if not (isinstance(kind, TensorType) and is_static(kind) and kind.size <= MOST_ELEMENTS):
            return None
        if value.op in ("constant", "input"):
            return value.tensor
        if value.op in _FROM_SHAPES:
            return _settled(_FROM_SHAPES[value.op](value), kind)
        operands = [self.of(operand) for operand in value.operands]
        if any(contents is None for contents in operands) or leaves_of(dict(value.attrs), Size):
            return None
        if all(isinstance(contents, Tensor) for contents in operands):
            stays = is_random(value.as_node()) or "captured" in value.attrs
            return None if stays else value.run(operands)
        if value.op not in _ON_FORMULAS:
            return None
        arrays = [np.array(contents.tolist(), object) for contents in operands]  # type: ignore[union-attr]
        return _settled(_ON_FORMULAS[value.op](value, *arrays), kind)


def _settled(formulas: Any, kind: TensorType) -> Tensor | np.ndarray | None:
    array = np.array(formulas, object).reshape(kind.shape)
    if not any(isinstance(item, Size) for item in array.flat):
        return torch.tensor(array.tolist(), dtype=kind.dtype).reshape(kind.shape)
    return array if kind.dtype in _HOLD_SIZES else None


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: np.frompyfunc(function, len(arrays), 1)(*arrays)


def _towards_zero(top: Dim, bottom: Dim) -> Dim:
    quotient = top // bottom
    if not (quotient * bottom == top or (top >= 0 and bottom >= 0)):
        raise Undecided("rounding down is not rounding towards zero")
    return quotient


def _remainder(value: Value, *arrays: np.ndarray) -> Any:
    if value.attrs["fmod"]:
        raise Undecided("the sign would follow the dividend")
    return _each(operator.mod)(value, *arrays)


def _gather(value: Value, data: np.ndarray, indices: np.ndarray) -> Any:
    if any(isinstance(index, Size) for index in indices.flat):
        raise Undecided("which item it takes is not known")
    return data.take(indices.astype(np.int64), value.attrs["axis"])


def _product(value: Value, data: np.ndarray, *axes: np.ndarray) -> Dim:
    if value.type.size != 1:
        raise Undecided("only a product of everything is followed")
    return sizes.product(data.flat)


_FROM_SHAPES: dict[str, Callable[[Value], Any]] = {
    "sizes": lambda v: v.attrs["values"],
    "onnx.Shape": lambda v: v.operands[0].shape[v.attrs.get("start") : v.attrs.get("end")],
    "onnx.Size": lambda v: sizes.product(v.operands[0].shape),
}
_ON_FORMULAS: dict[str, Callable[..., Any]] = {
    **{op: _each(getattr(operator, op)) for op in ("add", "sub", "mul", "neg", "lt", "gt")},
    "eq": _each(sizes.equal),
    "maximum": _each(sizes.larger),
    "minimum": _each(sizes.smaller),
    "where": _each(lambda condition, a, b: a if condition else b),
    "onnx.Div": _each(_towards_zero),
    "onnx.Mod": _remainder,
    "onnx.Gather": _gather,
    "onnx.ReduceProd": _product,
    "cast": lambda _, x: x,
    "reshape": lambda _, x: x,
    "transpose": lambda v, x: x.transpose(v.attrs["order"]),
    "slice": lambda v, x: x[as_python_index(v.attrs["index"])],
    "concat": lambda v, *parts: np.concatenate(parts, v.attrs["axis"]),
    "expand": lambda v, x: np.broadcast_to(x, v.shape),
}
