"""How many multiply-adds the operators that hold products perform."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cocolab.graph.node import Node, Ref, Shape, TensorType


@dataclass(frozen=True)
class Operands:
    """A node whose inputs all have known shapes."""

    node: Node
    types: Mapping[str, Any]
    constants: Mapping[str, Tensor]

    def shape(self, name: str) -> Shape:
        return self.types[self.node.attrs[name].name].shape

    @property
    def result_size(self) -> int:
        result = self.types.get(self.node.name)
        return result.size if isinstance(result, TensorType) else 0

    def constant(self, name: str) -> Tensor | None:
        ref = self.node.attrs.get(name)
        return self.constants.get(ref.name) if isinstance(ref, Ref) else None

    def kept(self, name: str) -> int:
        """The elements of a weight, less those that are known to be zero."""
        weight, zero = self.constant(name), self.constant(f"{name.lower()}_zero_point")
        if weight is None:
            return math.prod(self.shape(name))
        if zero is None:
            return int(torch.count_nonzero(weight))
        if zero.dim() == 1 and name.lower() != "b":  # one for each filter or row, not each column
            zero = zero.reshape(-1, *[1] * (weight.dim() - 1 if name == "w" else 1))
        return int(torch.count_nonzero(weight != zero))


def _convolution(operands: Operands, weight: str) -> int:
    return operands.result_size // operands.shape(weight)[0] * operands.kept(weight)


def _transposed_convolution(operands: Operands) -> int:
    return math.prod(operands.shape("X")) // operands.shape("W")[0] * operands.kept("W")


def _product(operands: Operands, left: str = "A", right: str = "B") -> int:
    depth = operands.shape(left)[-2:][0 if operands.node.attrs.get("transA") else -1]
    weight = left if operands.constant(right) is None else right
    return operands.result_size * depth * operands.kept(weight) // math.prod(operands.shape(weight))


def _recurrence(operands: Operands) -> int:
    return math.prod(operands.shape("X")[:-1]) * (operands.kept("W") + operands.kept("R"))


def _attention(operands: Operands) -> int:
    attrs, query, value = operands.node.attrs, operands.shape("Q"), operands.shape("V")
    keys = value[-2] + (operands.shape("past_key")[-2] if attrs["past_key"] else 0)
    width = value[-1]
    if len(query) == 3:  # the heads lie side by side in the last dimension
        width = width // attrs["kv_num_heads"] * attrs["q_num_heads"]
    return math.prod(query[:-1]) * keys * (query[-1] + width)


def _einsum(operands: Operands) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    refs, equation = operands.node.attrs["Inputs"], operands.node.attrs["equation"]
    tensors = [torch.empty(operands.types[ref.name].shape, device="meta") for ref in refs]
    with FlopCounterMode(display=False) as counter:
        torch.einsum(equation.replace(" ", ""), *tensors)
    count = counter.get_total_flops() // 2
    weights = [operands.constants[ref.name] for ref in refs if ref.name in operands.constants]
    if len(refs) == 2 and weights:
        return count * int(torch.count_nonzero(weights[-1])) // weights[-1].numel()
    return count


MULTIPLY_ADDS: dict[str, Callable[[Operands], int]] = {
    "Conv": lambda operands: _convolution(operands, "W"),
    "DeformConv": lambda operands: _convolution(operands, "W"),
    "ConvInteger": lambda operands: _convolution(operands, "w"),
    "QLinearConv": lambda operands: _convolution(operands, "w"),
    "ConvTranspose": _transposed_convolution,
    "MatMul": _product,
    "MatMulInteger": _product,
    "Gemm": _product,
    "QLinearMatMul": lambda operands: _product(operands, "a", "b"),
    "GroupedMatMul": lambda operands: operands.result_size * operands.shape("input")[1],
    "Einsum": _einsum,
    "LSTM": _recurrence,
    "GRU": _recurrence,
    "RNN": _recurrence,
    "Attention": _attention,
}
