"""GRU, LSTM and plain RNN layers: the shapes that they give, and stand-ins for them.

torch finds those shapes by unrolling the steps, which is slow and fixes the length. So an export
sees an opaque operator of the same schema, which gets its true name back on import.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.node import Node, Shape, TensorType, leaves_of, map_attrs
from cocolab.support.torch_private import schema_of

_KINDS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
TRUE_NAMES = {f"cocolab.{kind}.default": f"aten.{kind}.input" for kind in _KINDS}
RECURRENCES = frozenset(TRUE_NAMES.values())


def result_types(node: Node, types: Sequence[TensorType]) -> tuple[TensorType, ...]:
    """Return the types of the output and of each last state."""
    by_name = dict(zip(node.inputs, types, strict=True))
    call = map_attrs(dict(node.attrs), lambda leaf: by_name.get(getattr(leaf, "name", ""), leaf))
    x, states = call["input"], leaves_of(call["hx"], TensorType)
    if x.shape[1 if call["batch_first"] else 0] == 0:
        raise InputError(f"Layer {node.label!r} needs a sequence of at least one step, not {x}.")
    return TensorType(_output_shape(call, states[0].shape), x.dtype), *states


def _output_shape(call: Mapping[str, Any], state: Shape) -> Shape:
    return *call["input"].shape[:2], state[2] * (2 if call["bidirectional"] else 1)


def _stand_in(kind: str) -> Any:
    schema = schema_of(getattr(torch.ops.aten, kind).input)

    def results(*arguments: Any) -> tuple[Tensor, ...]:
        call = dict(zip((each.name for each in schema.arguments), arguments, strict=True))
        states = call["hx"] if kind == "lstm" else [call["hx"]]
        shapes = _output_shape(call, states[0].shape), *(state.shape for state in states)
        return tuple(map(call["input"].new_empty, shapes))

    if not hasattr(torch.ops.cocolab, kind):  # it outlives a reload of this module
        torch.library.define(f"cocolab::{kind}", str(schema).removeprefix(f"aten::{kind}.input"))
        torch.library.impl(f"cocolab::{kind}", "cpu", getattr(torch.ops.aten, kind).input)
        torch.library.register_fake(f"cocolab::{kind}", results)
    return getattr(torch.ops.cocolab, kind).default


STAND_INS = {getattr(torch, kind): _stand_in(kind) for kind in _KINDS}
