"""How a plain function becomes the reference of an ONNX operator.

Its parameters are the inputs and attributes of the operator's schemas, over all opsets, in lower
case, and with `x` for "X", "input" and "data" alike. What a node leaves out is not passed. A
`Literal` annotation lists the values that the function knows, and all others are refused. A
`**window` collects strides, dilations and pads. Several outputs are returned as a tuple; a list
is an ONNX sequence.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.calls.references.dtypes import DTYPES, type_name

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = Tensor | list[int]  # an attribute in old opsets, and an input in new ones

_WINDOW = ("strides", "dilations", "pads")
_NAME_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True)
class Reference:
    op_type: str
    function: Callable[..., Any]
    ignores: tuple[str, ...] = ()  # attributes that make no difference to the result

    @cached_property
    def parameters(self) -> dict[str, tuple[Any, ...]]:
        """Each parameter, with the values that it is limited to, if any."""
        parameters: dict[str, tuple[Any, ...]] = {}
        for name, given in inspect.signature(self.function).parameters.items():
            if given.kind is given.VAR_KEYWORD:
                parameters |= dict.fromkeys(_WINDOW, ())
            else:
                limited = get_origin(given.annotation) is Literal
                parameters[name] = get_args(given.annotation) if limited else ()
        return parameters

    def knows(self, name: str) -> bool:
        return _parameter(name) in self.parameters or name in self.ignores

    def check(self, name: str, value: Any) -> None:
        """Refuse an attribute's value that the function has no answer for."""
        choices = self.parameters.get(_parameter(name))
        if choices and value not in choices:
            raise unsupported(self.op_type, f"{name}={value!r}")
        if name in _NAME_A_TYPE and value and value not in DTYPES:
            raise unsupported(self.op_type, f"{name}={type_name(value)}")

    def __call__(self, attrs: Mapping[str, Any]) -> Any:
        arguments = {}
        for name, value in attrs.items():
            if value is not None and _parameter(name) in self.parameters:
                self.check(name, value)
                arguments[_parameter(name)] = value
        return self.function(**arguments)


REFERENCES: dict[str, Reference] = {}


def reference(*op_types: str, ignores: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        REFERENCES.update({name: Reference(name, function, ignores) for name in op_types})
        return function

    return register


def unsupported(op_type: str, what: str) -> InputError:
    return InputError(f"ONNX's {op_type} is not supported with {what}.")


def ints(value: Ints | int | None) -> list[int]:
    if isinstance(value, Tensor):
        return [int(number) for number in value.reshape(-1).tolist()]
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    return values.reshape([values.numel()] + [1] * (rank - 1 - axis % rank))


@cache
def _parameter(name: str) -> str:
    return "x" if name in ("input", "data") else name.lower()
