"""A node that points at its operands, which is how binding and rewriting see a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import operators
from cocolab.graph.node import Node, Ref, Shape, TensorType, leaves_of, map_attrs
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.sizes import Size, Undecided


class Value:
    """An input, a constant, or an operator on other values. `x * y` and `x @ y` make new ones."""

    def __init__(
        self, op: str, operands: Sequence["Value"], attrs: Mapping[str, Any], kind: Any
    ) -> None:
        self.op, self.operands, self.attrs = op, list(operands), attrs
        self.type: Any = kind  # a `TensorType`, a list of them, or None if it is not known
        self.tensor: Any = None  # of a constant
        self.name = self.layer = ""
        # Set once it is part of a `Dag`.
        self.dag: Any = None
        self.position = 0
        self.users: dict[Value, int] = {}

    @classmethod
    def of(cls, op: str, /, *operands: "Value", layer: str = "", **attrs: Any) -> "Value":
        """Apply one of cocolab's own operators."""
        types = [operand.type for operand in operands]
        if not all(isinstance(kind, TensorType) for kind in types):
            raise Undecided("an operand's shape is not known")
        if op not in _NO_SIZES and any(size.depends_on_data for size in leaves_of(attrs, Size)):
            raise Undecided("an attribute would depend on the data")
        kind = operators.result_type(Node(op, op, (), attrs, layer), types)
        value = cls(op, operands, attrs, kind)
        value.layer = layer
        return value

    @classmethod
    def call(cls, op: str, arguments: Mapping[str, Any], kind: Any = None) -> "Value":
        """A torch or ONNX operator, with values among its arguments."""
        operands: list[Value] = []

        def numbered(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            operands.append(leaf)
            return Ref(str(len(operands) - 1))

        attrs = map_attrs(dict(arguments), numbered)
        return cls(op, operands, attrs, kind)

    @classmethod
    def constant(cls, tensor: Tensor, name: str = "") -> "Value":
        value = cls("constant", (), {}, TensorType.of(tensor))
        value.tensor, value.name = tensor, name
        return value

    def number(self, number: float) -> "Value":
        """A constant of this value's type."""
        return Value.constant(torch.tensor(number, dtype=self.dtype))

    @property
    def shape(self) -> Shape:
        return self._tensor_type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor_type.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def _tensor_type(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise Undecided("its shape is not known")
        return self.type

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_call(self) -> bool:
        return "." in self.op

    @property
    def is_shared(self) -> bool:
        """Whether several nodes read it, so that it outlives the removal of one."""
        return len(self.users) > 1

    def argument(self, name: str) -> Any:
        """A call's argument, with values for its tensors. None if it is not given."""
        return map_attrs(self.attrs.get(name), self._operand_for)

    def _operand_for(self, leaf: Any) -> Any:
        return self.operands[int(leaf.name)] if isinstance(leaf, Ref) else leaf

    def with_arguments(self, kind: Any = None, /, **changes: Any) -> "Value":
        """The same call with other arguments, and of the same type unless one is given."""
        arguments = map_attrs(dict(self.attrs), self._operand_for) | changes
        value = Value.call(self.op, arguments, kind or self.type)
        value.layer = self.layer
        return value

    def on(self, *operands: "Value", **changes: Any) -> "Value":
        """The same operator on other operands. A call must be element-wise."""
        if not self.is_call:
            return Value.of(self.op, *operands, layer=self.layer, **{**self.attrs, **changes})
        shape = operators.broadcast_shapes(*(operand.shape for operand in operands))
        value = Value(self.op, operands, self.attrs, TensorType(shape, self.dtype))
        value.layer = self.layer
        return value

    def as_node(self, inputs: Sequence[str] | None = None) -> Node:
        """The node, reading values of these names, or else of its operands' numbers."""
        if inputs is None:
            numbers = tuple(map(str, range(len(self.operands))))
            return Node(self.name, self.op, numbers, self.attrs, self.layer)
        attrs = self.attrs
        if self.is_call:
            attrs = map_attrs(attrs, lambda a: Ref(inputs[int(a.name)]) if type(a) is Ref else a)
        return Node(self.name, self.op, tuple(inputs), attrs, self.layer)

    def run(self, tensors: Sequence[Any]) -> Any:
        try:
            with torch.no_grad():
                return operators.run_node(self.as_node(), tensors)
        except operators.RUN_ERRORS as error:
            raise InputError(f"Layer {self.as_node().label!r} cannot run: {error}") from error

    def __add__(self, other: "Value") -> "Value":
        return Value.of("add", self, other)

    def __sub__(self, other: "Value") -> "Value":
        return Value.of("sub", self, other)

    def __mul__(self, other: "Value") -> "Value":
        return Value.of("mul", self, other)

    def __truediv__(self, other: "Value") -> "Value":
        return Value.of("div", self, other)

    def __neg__(self) -> "Value":
        return Value.of("neg", self)

    def __matmul__(self, other: "Value") -> "Value":
        return Value.of("matmul", self, other, flipped=(False, False))

    def reshape(self, *shape: Any) -> "Value":
        return Value.of("reshape", self, shape=shape)

    def permute(self, *order: int) -> "Value":
        return Value.of("transpose", self, order=order)

    def along(self, axis: int, entry: Any) -> "Value":
        """A span of one axis, or a position on it."""
        index = tuple(entry if n == axis else WHOLE for n in range(self.rank))
        return Value.of("slice", self, index=index)

    def flipped(self) -> "Value":
        """Swap the last two axes."""
        return self.permute(*range(self.rank - 2), self.rank - 1, self.rank - 2)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}: {self.type}>"


_NO_SIZES = frozenset(operators.ELEMENTWISE)
