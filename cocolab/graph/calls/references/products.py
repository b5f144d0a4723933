"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.dtypes import widening
from cocolab.graph.calls.references.registry import reference


@reference("MatMul")
@widening
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@reference("Gemm")
@widening
def gemm(
    a: Tensor,
    b: Tensor,
    alpha: float,
    beta: float,
    transa: int,
    transb: int,
    c: Tensor | None = None,
) -> Tensor:
    rows, weight = a.mT if transa and a.dim() > 1 else a, b if transb else b.T
    bias = c if beta else None
    if alpha == 1 and (bias is None or (beta == 1 and bias.shape == weight.shape[:1])):
        return F.linear(rows, weight, bias)
    result = alpha * F.linear(rows, weight)
    return (result if bias is None else result + beta * bias).to(a.dtype)


@reference("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, group_indices: Tensor, transb: int, bias: Tensor | None = None
) -> Tensor:
    result = x.new_zeros(*group_indices.shape, weights.shape[1 if transb else 2])
    for group in group_indices.unique().tolist():
        rows, choices = (group_indices == group).nonzero(as_tuple=True)
        weight = weights[group] if transb else weights[group].T
        result[rows, choices] = F.linear(x[rows], weight, None if bias is None else bias[group])
    return result


@reference("Einsum")
def einsum(inputs: list[Tensor], equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs).to(inputs[0].dtype)


@reference("Det")
def det(x: Tensor) -> Tensor:
    return torch.linalg.det(x)
