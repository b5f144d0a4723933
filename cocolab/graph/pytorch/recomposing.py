"""Restores the usual calls of layers that torch has rewritten as its core operators."""

from collections.abc import Mapping
from typing import Any

from cocolab.graph.node import Node

# These give the layer's result first, and then statistics or indices.
_FIRST_OF: dict[str, tuple[str, dict[str, Any]]] = {
    "aten._native_batch_norm_legit_no_training.default": (
        "aten.batch_norm.default",
        {"training": False, "cudnn_enabled": False},
    ),
    "aten.native_layer_norm.default": ("aten.layer_norm.default", {"cudnn_enable": False}),
    "aten.max_pool2d_with_indices.default": ("aten.max_pool2d.default", {}),
}


def recomposed(node: Node, earlier: Mapping[str, Node]) -> Node:
    """The call that a module would have made, or else the node as it is."""
    attrs = dict(node.attrs)

    def instead(op: str, arguments: Mapping[str, Any], layer: str = node.layer) -> Node:
        return Node.call(node.name, op, dict(arguments), layer)

    if node.op == "operator.getitem" and attrs["args"][1] == 0:
        source = earlier.get(node.inputs[0])
        if source is not None and source.op in _FIRST_OF:
            op, more = _FIRST_OF[source.op]
            return instead(op, {**source.attrs, **more}, source.layer)
        if source is not None and source.op == "aten.native_group_norm.default":
            given = {name: source.attrs[name] for name in ("input", "weight", "bias", "eps")}
            given |= {"num_groups": source.attrs["group"], "cudnn_enabled": False}
            return instead("aten.group_norm.default", given, source.layer)
    if node.op == "aten.convolution.default" and len(attrs["stride"]) == 2:
        if attrs.pop("transposed"):
            return instead("aten.conv_transpose2d.input", attrs)
        del attrs["output_padding"]
        return instead("aten.conv2d.default", attrs)
    if node.op == "aten._softmax.default" and not attrs.pop("half_to_float"):
        return instead("aten.softmax.int", attrs | {"dtype": None})
    return node
