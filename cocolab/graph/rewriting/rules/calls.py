"""Calls of torch and ONNX operators: made from their long spellings, or opened for other rules."""

import functools
import math
import re
from typing import Any

import torch

from cocolab.graph.node import TensorType
from cocolab.graph.operators.movement import added_ones
from cocolab.graph.rewriting.queries import both_ways, filling, is_single
from cocolab.graph.rewriting.rules.registry import exact, fast_math
from cocolab.graph.value import Value

_PRODUCTS = "aten.addmm.default aten.baddbmm.default aten.einsum.default onnx.Einsum"
_NEWEST = math.inf  # the opset of a graph that came from torch


def _onnx(op_type: str, like: Value, **arguments: Any) -> Value:
    common = {"opset": like.dag.opset, "outputs": 1}
    return Value.call(f"onnx.{op_type}", arguments | common, like.type)


@fast_math("mul", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))))
def fuse_gelu(value: Value) -> Value | None:
    """x * (1 + erf(x / √2)) / 2 → gelu(x), in torch and from ONNX's opset 20."""
    for inner, last in both_ways(value):
        factors = [*inner.operands, last] if inner.op == "mul" and not inner.is_shared else []
        for x in factors if (value.dag.opset or _NEWEST) >= 20 else ():
            has_half = any(filling(factor) == 0.5 for factor in factors)
            if has_half and x.type == value.type and any(_is_gate(f, x) for f in factors):
                if value.dag.opset:
                    return _onnx("Gelu", value, X=x, approximate="none")
                return Value.call("aten.gelu.default", {"self": x, "approximate": "none"}, x.type)
    return None


def _is_gate(value: Value, x: Value) -> bool:
    """Whether it is 1 + erf(x / √2), with the root rounded to a float."""
    erf = _beside(value, "add", 1)
    if erf is None or erf.op != "erf":
        return False
    (scaled,) = erf.operands
    return x in (_beside(scaled, "div", math.sqrt(2)), _beside(scaled, "mul", math.sqrt(0.5)))


def _beside(value: Value, op: str, number: float) -> Value | None:
    """What this operator combines with the number."""
    close = 2 * torch.finfo(value.dtype).eps if value.op == op else 0
    pairs = both_ways(value) if value.op == op else ()
    return next((x for x, c in pairs if math.isclose(filling(c) or 0, number, rel_tol=close)), None)


def _layer_norm(x: torch.Tensor) -> torch.Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred**2).mean(-1, keepdim=True) + 1e-5).sqrt()


@fast_math("div", _layer_norm)
def fuse_layer_norm(value: Value) -> Value | None:
    """(x - mean) / sqrt(variance + ε) → layer_norm(x), in torch and from ONNX's opset 17."""
    centred, root = value.operands
    if (centred.op, root.op) != ("sub", "sqrt") or root.operands[0].op != "add":
        return None
    x, mean = centred.operands
    plain = value.dtype == torch.float32 and value.type == x.type and x.type.shape[-1:] != ()
    if not plain or (value.dag.opset or _NEWEST) < 17 or _averaged(mean) is not x:
        return None
    for variance, eps in both_ways(root.operands[0]):
        square, width = _averaged(variance), x.shape[-1]
        if square and _squared(square) is centred and is_single(eps) and type(width) is int:
            if filling(eps) is None or len(centred.users) > 2 or root.is_shared:
                return None
            ones = Value.constant(torch.ones(width))
            if value.dag.opset:
                arguments: dict[str, Any] = {
                    "X": x,
                    "Scale": ones,
                    "B": None,
                    "axis": -1,
                    "stash_type": 1,
                }
                return _onnx("LayerNormalization", value, epsilon=filling(eps), **arguments)
            arguments = {"input": x, "normalized_shape": [width], "weight": ones, "bias": None}
            return Value.call("aten.layer_norm.default", arguments | {"eps": filling(eps)}, x.type)
    return None


def _averaged(value: Value) -> Value | None:
    """What it is the mean of, along the last axis."""
    if value.op not in ("aten.mean.dim", "onnx.ReduceMean") or value.attrs.get("dtype"):
        return None
    x = value.operands[0]
    return x if _axes(value) == [x.rank - 1] and value.rank == x.rank else None


def _axes(reduction: Value) -> list[int]:
    axes = reduction.argument("axes") or reduction.argument("dim") or []
    if isinstance(axes, Value):
        axes = axes.tensor.flatten().tolist() if axes.is_constant else []
    return sorted(axis % reduction.operands[0].rank for axis in axes)


def _squared(value: Value) -> Value | None:
    is_product = value.op == "mul" and value.operands[0] is value.operands[1]
    return value.operands[0] if is_product or value.attrs.get("exponent") == 2 else None


@exact("reshape", lambda x: x.sum(1).unsqueeze(1))
def keep_reduced_axes(value: Value) -> Value | None:
    """An axis that is reduced and then put back is kept in the first place."""
    (inner,) = value.operands
    flag = "keepdims" if inner.op.startswith("onnx.Reduce") else "keepdim"
    if inner.attrs.get(flag, True) or inner.is_shared or not added_ones(inner.shape, value.shape):
        return None
    if not isinstance(inner.attrs.get("dim", []), list) or not (axes := _axes(inner)):
        return None
    shape = tuple(1 if n in axes else side for n, side in enumerate(inner.operands[0].shape))
    kept = type(inner.attrs[flag])(1)
    return inner.with_arguments(TensorType(shape, inner.dtype), **{flag: kept})


@fast_math(_PRODUCTS, lambda a, b, c: torch.einsum("ij,jk->ik", a, b) + torch.addmm(c, a, b @ c))
def open_products(value: Value) -> Value | None:
    """An einsum of matrices in a row, and an addmm in a chain, are plain products."""
    if value.op in ("aten.addmm.default", "aten.baddbmm.default"):
        total = value.argument("self")
        a, b = (value.argument(f"mat{n}") or value.argument(f"batch{n}") for n in (1, 2))
        gains = b.is_constant or "matmul" in (a.op, b.op)
        return a @ b + total if gains and value.attrs["alpha"] == value.attrs["beta"] == 1 else None
    *terms, result = re.split(",|->", value.attrs["equation"].replace(" ", ""))
    if len(terms) != len(value.operands) or min(map(len, terms), default=0) < 2 or len(terms) < 2:
        return None
    batch, path = result[:-2], [terms[0][-2], *(term[-1] for term in terms)]
    in_a_row = all(t[-2:] == "".join(path[n : n + 2]) for n, t in enumerate(terms))
    alike = all(term[:-2] in ("", batch) for term in terms) and result[-2:] == path[0] + path[-1]
    letters = batch.replace("...", "") + "".join(path)
    if not (in_a_row and alike and letters.isalpha() and len(set(letters)) == len(letters)):
        return None
    pairs = zip(value.operands, value.operands[1:], strict=False)
    if any(a.shape[-1] != b.shape[-2] for a, b in pairs):  # einsum would broadcast them
        return None
    return functools.reduce(Value.__matmul__, value.operands)
