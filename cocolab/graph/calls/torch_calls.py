"""Nodes that are calls into torch: every operator that cocolab does not define itself.

Their `op` is an overload such as `aten.softmax.int`, with `attrs` named as in its schema, or a
Python function on sizes such as `operator.mul`, with its arguments in `attrs["args"]`.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from cocolab.errors import InputError
from cocolab.graph.calls import recurrences
from cocolab.graph.node import Node, Ref, TensorType, fill
from cocolab.support.torch_private import pytree, sym_sqrt

GUARD = "aten._assert_scalar.default"

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos lshift rshift"
_LOGIC = "eq ne lt le gt ge and_ or_ getitem"
_SYMBOLIC = "sym_not sym_min sym_max sym_int sym_float sym_ite sym_sum"

PYTHON_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in f"{_ARITHMETIC} {_LOGIC}".split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "torch._sym_sqrt": sym_sqrt,
    "builtins.round": round,
}
_NEED_CONTIGUOUS = ("aten.view_as_complex.default", "aten.view.dtype")


@cache
def overload(op: str) -> Any:
    try:
        namespace, name, variant = op.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), variant)
    except (AttributeError, ValueError, RuntimeError):
        raise InputError(f"torch {torch.__version__} has no operator {op!r}.") from None


def run(node: Node, values: Sequence[Any], **overrides: Any) -> Any:
    arguments = fill(dict(node.attrs), dict(zip(node.inputs, values, strict=True)).__getitem__)
    if node.op in PYTHON_FUNCTIONS:
        return PYTHON_FUNCTIONS[node.op](*arguments["args"])
    if node.op in _NEED_CONTIGUOUS:  # the graph does not keep track of the order in memory
        arguments["self"] = arguments["self"].clone(memory_format=torch.contiguous_format)
    try:
        return overload(node.op)(**arguments | overrides)
    except (IndexError, RuntimeError):
        if node.op == "aten.embedding.default":
            require_rows(arguments["indices"], len(arguments["weight"]))
        if node.op == "aten.index_select.default" and arguments["self"].dim():
            require_positions(arguments["index"], 0, arguments["self"].shape[arguments["dim"]])
        if node.op == "aten.gather.default" and node.layer.endswith("embeddings"):  # RoBERTa's
            require_rows(arguments["index"], arguments["self"].shape[arguments["dim"]])
        raise


def require_rows(indices: torch.Tensor, rows: int) -> None:
    """Refuse indices outside an embedding's table. torch's own error does not say which."""
    if len(outside := indices[(indices < 0) | (indices >= rows)]):
        raise IndexError(
            f"its table has rows 0 to {rows - 1}, and is asked for {int(outside[-1])}. A token id "
            "is out of range, or the sequence is longer than the position embeddings."
        ) from None


def require_positions(indices: torch.Tensor, first: int, side: int) -> None:
    """As `require_rows`, for any axis. `first` is negative where an index may count back."""
    if len(outside := indices[(indices < first) | (indices >= side)]):
        raise IndexError(
            f"its axis has positions {first} to {side - 1}, and is asked for {int(outside[-1])}."
        ) from None


def reads_memory(op: str) -> bool:
    """Whether the result depends on how the input lies in memory, and not only on its values."""
    return op.startswith(("aten.as_strided", "aten.sym_stride", "aten.sym_storage_offset"))


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return node.op.count(".") == 2 and tag in overload(node.op).tags


def result_type(node: Node, types: Sequence[Any]) -> Any:
    """Infer a call's `TensorType` or a list of them, or None if only real data can tell."""
    if any(given is None for given in types):
        return None
    if node.op in recurrences.RECURRENCES:
        return recurrences.result_types(node, types)
    try:
        placement = {"device": torch.device("meta")} if "device" in node.attrs else {}
        result = run(node, _shapes_only(list(types)), **placement)
    except Exception:  # if the call is wrong rather than data-dependent, it fails again when run
        return None
    if not result_is_tensors(result):
        return None
    return pytree.tree_map(TensorType.of, result)


def result_is_tensors(result: Any) -> bool:
    return all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(result))


def _shapes_only(types: Any) -> Any:
    return pytree.tree_map(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), types)


# Products, and the names of the two arguments that are multiplied.
_PRODUCTS = {
    "matmul": ("self", "other"),
    "linalg_matmul": ("self", "other"),
    "addmv": ("mat", "vec"),
    "vdot": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


def flops(node: Node, types: Mapping[str, Any], constants: Mapping[str, torch.Tensor]) -> int:
    """2 x the multiply-adds, if the call is a convolution or holds matrix products."""
    result = types[node.name]
    if not node.op.startswith("aten.") or any(types[name] is None for name in node.inputs):
        return 0
    kind, attrs = node.op.split(".")[1], node.attrs

    def shape(ref: Ref) -> tuple[int, ...]:
        return types[ref.name].shape

    def kept(ref: Ref) -> int:
        weight = constants.get(ref.name)
        return math.prod(shape(ref)) if weight is None else int(torch.count_nonzero(weight))

    if kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") and "input" in attrs:
        matrices = [ref for ref in attrs["params"] if len(shape(ref)) == 2]
        return 2 * math.prod(shape(attrs["input"])[:-1]) * sum(map(kept, matrices))
    if kind in ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"):
        return 2 * shape(attrs["input"])[0] * (kept(attrs["w_ih"]) + kept(attrs["w_hh"]))
    if kind == "scaled_dot_product_attention":
        query, value = shape(attrs["query"]), shape(attrs["value"])
        return 2 * math.prod(query[:-1]) * value[-2] * (query[-1] + value[-1])
    if not isinstance(result, TensorType) or not result.size:
        return 0
    if kind in ("conv1d", "conv2d", "conv3d", "linear", "convolution") or "conv_transpose" in kind:
        # A transposed convolution applies its weight at each input position, not each output.
        transposed = "transpose" in kind or attrs.get("transposed")
        cells = math.prod(shape(attrs["input"])) if transposed else result.size
        return 2 * cells // shape(attrs["weight"])[0] * kept(attrs["weight"])
    if kind in _PRODUCTS:
        left, right = (attrs[name] for name in _PRODUCTS[kind])
        weight = right if right.name in constants else left
        return 2 * result.size * shape(left)[-1] * kept(weight) // max(1, math.prod(shape(weight)))
    if kind == "bilinear":  # the weight times one input, and that times the other
        rows = result.size // result.shape[-1]
        return 2 * rows * (kept(attrs["weight"]) + result.shape[-1] * shape(attrs["input2"])[-1])
    if kind in ("einsum", "tensordot", "inner", "linalg_multi_dot", "chain_matmul"):
        return _counted_by_torch(node, [types[name] for name in node.inputs])
    return 0


def _counted_by_torch(node: Node, types: list[TensorType]) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        run(node, _shapes_only(types))
    return counter.get_total_flops()
