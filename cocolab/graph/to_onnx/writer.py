"""Collects the nodes and tensors of an ONNX file, in whatever way its opset spells them."""

from collections.abc import Iterable
from typing import Any

import torch
from onnx import NodeProto, helper
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.calls.onnx_schemas import schema_of
from cocolab.graph.dag import unused_name


class Writer:
    def __init__(self, opset: int, reserved: Iterable[str]) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, Tensor] = {}
        self.stem = "value"  # what new values are named after
        self._taken = dict.fromkeys(reserved, 0)
        self._constants: dict[Any, str] = {}
        self._helpers: dict[Any, str] = {}

    def new_name(self, like: str) -> str:
        return unused_name(like, self._taken)

    def emit(self, op_type: str, *inputs: str, **arguments: Any) -> str:
        """Add a node, and name its result.

        Each argument becomes an attribute or an input, as the opset has it. For an input, give
        the name of a value, a tensor, or whole numbers.
        """
        if (schema := schema_of(op_type, self.opset)) is None:
            raise InputError(f"ONNX has no operator {op_type} in opset {self.opset}.")
        given = {name: value for name, value in arguments.items() if value is not None}
        attrs = {n: v for n, v in given.items() if n in schema.kinds and v != schema.defaults[n]}
        names = [*inputs, *(self._input(given.get(n)) for n in schema.inputs[len(inputs) :])]
        while names and not names[-1]:
            names.pop()
        result = self.new_name(self.stem)
        self.nodes.append(helper.make_node(op_type, names, [result], **attrs))
        return result

    def shared(self, op_type: str, *inputs: str, **arguments: Any) -> str:
        """As `emit`, for a helper node that others may have asked for already."""
        key = op_type, inputs, repr(arguments)
        if key not in self._helpers:
            self._helpers[key] = self.emit(op_type, *inputs, **arguments)
        return self._helpers[key]

    def rename_last(self, old: str, new: str) -> str:
        """Give the newest node's result another name, unless others may come to read it."""
        if self.nodes[-1].output != [old] or old == next(reversed(self._helpers.values()), None):
            return old
        self.nodes[-1].output[0] = new
        return new

    def constant(self, tensor: Tensor, like: str | None = None) -> str:
        """Add a tensor. Those without a name are small, and equal ones are stored once."""
        key = (tensor.dtype, repr(tensor.tolist())) if like is None else (like, tensor.stride())
        if key not in self._constants:
            self._constants[key] = self.new_name(like or "constant")
            self.tensors[self._constants[key]] = tensor
        return self._constants[key]

    def _input(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return self.constant(
            value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.int64)
        )
