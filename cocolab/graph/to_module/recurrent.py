"""Recurrent nodes as torch's LSTM, GRU and RNN, where those compute the same."""

from typing import Any

from torch import Tensor, nn

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.to_module.blueprint import Blueprint, Call, Keys, reading

_IN_TORCH: dict[str, tuple[Any, dict[str, str]]] = {
    "aten.lstm.input": (nn.LSTM, {}),
    "aten.gru.input": (nn.GRU, {}),
    "aten.rnn_tanh.input": (nn.RNN, {"nonlinearity": "tanh"}),
    "aten.rnn_relu.input": (nn.RNN, {"nonlinearity": "relu"}),
}
# The class, its activations, and where its gates are among ONNX's.
_IN_ONNX: dict[str, tuple[Any, list[str], list[int]]] = {
    "onnx.LSTM": (nn.LSTM, ["sigmoid", "tanh", "tanh"], [0, 2, 3, 1]),
    "onnx.GRU": (nn.GRU, ["sigmoid", "tanh"], [1, 0, 2]),
    "onnx.RNN": (nn.RNN, ["tanh"], [0]),
}
_DIRECTIONS = {"forward": ["_l0"], "bidirectional": ["_l0", "_l0_reverse"]}
_NOT_IN_TORCH = ("sequence_lens", "P", "clip", "input_forget", "layout")
# Each of ONNX's tensors holds these of torch's, for one direction after another.
_PARTS = {"W": ["weight_ih"], "R": ["weight_hh"], "B": ["bias_ih", "bias_hh"]}

Reordered = dict[tuple[str, str], Tensor]


def recurrent_blueprint(node: Node, graph: Graph, reordered: Reordered) -> Blueprint | None:
    """Describe a recurrent node as one of torch's layers, if it can be one.

    `reordered` remembers weights in torch's order, so that layers can go on sharing them.
    """
    if node.op in _IN_TORCH:
        return _from_torch(node, graph)
    return _from_onnx(node, graph, reordered) if node.op in _IN_ONNX else None


def _from_torch(node: Node, graph: Graph) -> Blueprint | None:
    attrs, (kind, options) = node.attrs, _IN_TORCH[node.op]
    names = [ref.name for ref in attrs["params"]]
    if not set(names) <= set(graph.constants):
        return None
    weights = [graph.constants[name] for name in names]
    layer = kind(
        *(weight.shape[1] for weight in weights[:2]),
        bias=attrs["has_biases"],
        **{name: attrs[name] for name in ("num_layers", "batch_first", "bidirectional")},
        **options,
        device="meta",
    )
    shapes = {name: parameter.shape for name, parameter in layer.named_parameters()}
    if list(shapes.values()) != [weight.shape for weight in weights]:  # it has projections
        return None
    state = attrs["hx"] if kind is nn.LSTM else [attrs["hx"]]
    call = Call(tuple(ref.name for ref in (attrs["input"], *state)), _as_torch_calls_it)

    def nodes(keys: Keys) -> list[Node]:
        return [node.reading(dict(zip(names, keys.values(), strict=True)))]

    return Blueprint(layer, names[0], dict(zip(shapes, weights, strict=True)), call, nodes)


def _as_torch_calls_it(layer: nn.Module, node: Node, x: Tensor, *state: Tensor) -> list[Tensor]:
    y, last = layer(x, (state[0] if len(state) == 1 else state) if state else None)
    return [y, *last] if isinstance(last, tuple) else [y, last]


def _from_onnx(node: Node, graph: Graph, reordered: Reordered) -> Blueprint | None:
    attrs, (kind, _, gates) = node.attrs, _IN_ONNX[node.op]
    names = {key: attrs[key].name for key in _PARTS if attrs[key]}
    if not _torch_has_it(node) or not set(names.values()) <= set(graph.constants):
        return None
    ways, tensors = _DIRECTIONS[attrs["direction"]], {}
    features, hidden = (graph.constants[names[key]].shape[-1] for key in "WR")
    layer = kind(features, hidden, bias="B" in names, bidirectional=len(ways) > 1, device="meta")
    roles = {key: [part + way for way in ways for part in _PARTS[key]] for key in names}
    for key, name in names.items():
        whole, shape = graph.constants[name], getattr(layer, roles[key][0]).shape
        if whole.numel() != len(roles[key]) * shape.numel():
            return None
        for role, part in zip(
            roles[key], whole.reshape(len(roles[key]), len(gates), -1), strict=True
        ):
            tensors[role] = reordered.setdefault((name, role), part[gates].reshape(shape))

    def joined(key: str, keys: Keys) -> list[Node]:
        """The nodes that put ONNX's tensor together again. They fold away."""
        name, shape = f"{node.name}:{key}", tuple(graph.constants[names[key]].shape)
        rows = [
            (place * hidden, (place + 1) * hidden, 1) for place in map(gates.index, sorted(gates))
        ]
        columns = () if key == "B" else (WHOLE,)
        cuts = [
            Node(f"{name}.{role}.{gate}", "slice", (keys[role],), {"index": (span, *columns)})
            for role in roles[key]
            for gate, span in enumerate(rows)
        ]
        join = Node(f"{name}.rows", "concat", tuple(cut.name for cut in cuts), {"axis": 0})
        return [*cuts, join, Node(name, "reshape", (join.name,), {"shape": shape})]

    def nodes(keys: Keys) -> list[Node]:
        before = [part for key in names for part in joined(key, keys)]
        return [*before, reading(node, **{key: f"{node.name}:{key}" for key in names})]

    given = (attrs.get(key) for key in ("X", "initial_h", "initial_c"))
    call = Call(tuple(ref.name for ref in given if ref), _as_onnx_calls_it)
    return Blueprint(layer, names["W"], tensors, call, nodes)


def _torch_has_it(node: Node) -> bool:
    attrs, (kind, usual, _) = node.attrs, _IN_ONNX[node.op]
    activations = [name.lower() for name in attrs["activations"] or usual]
    return (
        attrs["direction"] in _DIRECTIONS
        and activations in (usual, 2 * usual)
        and not any(attrs.get(name) for name in _NOT_IN_TORCH)
        and (kind is not nn.GRU or bool(attrs["linear_before_reset"]))
        and (kind is not nn.LSTM or bool(attrs["initial_h"]) == bool(attrs["initial_c"]))
    )


def _as_onnx_calls_it(layer: nn.Module, node: Node, x: Tensor, *state: Tensor) -> Any:
    y, *last = _as_torch_calls_it(layer, node, x, *state)
    y = y.unflatten(2, (len(_DIRECTIONS[node.attrs["direction"]]), -1)).transpose(1, 2)
    count = node.attrs["outputs"]
    return y.contiguous() if count == 1 else [y.contiguous(), *last][:count]
