"""Operators that write in place, which a graph of values cannot hold."""

from typing import Any

import torch
from torch import Tensor, fx

from cocolab.support.torch_private import HigherOrderOperator, schema_of

# Their results share memory with nothing, so a sole reader may overwrite them unnoticed.
_FRESH = {
    *("conv1d", "conv2d", "conv_transpose2d", "linear", "max_pool2d", "avg_pool2d", "cat"),
    *("batch_norm", "group_norm", "layer_norm", "lift_fresh_copy", "add", "mul", "relu"),
    "cocolab",  # its own operators
}
_RENAMED = {"relu_", "relu6_", "hardtanh_", "silu_", "add_", "mul_", "detach_"}


def without_hidden_writes(program: Any) -> Any:
    """The program, rewritten if it writes to memory that another node can see, or nests a graph.

    Torch can rewrite any such program, but slowly; `relu_` and `+=` usually need only a new name.
    """
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    nested = any(isinstance(node.target, HigherOrderOperator) for node in calls)
    if not nested and all(_writes_unseen(node) for node in calls if _writes(node)):
        return program
    # An idle dropout returns its very input, but the rewrite would take it for a copy.
    dropouts = (node for node in calls if _kind(node).endswith("dropout"))
    idle = {node: (node.target, node.args) for node in dropouts if node.args[2:] == (False,)}
    try:
        for node in idle:
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
        program.graph_module.recompile()
        return program.run_decompositions({})
    finally:  # the program may be the user's
        for node, (target, args) in idle.items():
            node.target, node.args = target, args
        program.graph_module.recompile()


def out_of_place_name(node: fx.Node) -> str:
    return str(node.target).replace("_.", ".") if _writes(node) else str(node.target)


def _kind(node: fx.Node) -> str:
    return str(node.target).removeprefix("aten.").partition(".")[0]


def _writes(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    return (schema is not None and schema.is_mutable) or _kind(node) == "detach_"


def _writes_unseen(node: fx.Node) -> bool:
    if _kind(node) not in _RENAMED:
        return False
    tensors = [source.meta["val"] for source in node.all_input_nodes]
    if len({t.dtype for t in tensors if isinstance(t, Tensor)}) > 1:
        return False  # in place the result keeps its type; out of place it is promoted
    written = node.all_input_nodes[0]
    readers = [user for user in written.users if _kind(user) != "sym_size"]
    owns_memory = _writes(written) or _kind(written) in _FRESH
    return written.op == "call_function" and owns_memory and readers == [node]
