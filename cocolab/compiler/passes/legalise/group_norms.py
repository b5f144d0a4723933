"""Finds GroupNorm in its several spellings. Instance norm is one with a group for each channel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cocolab.compiler.passes.editor import Editor
from cocolab.graph import Graph, Node
from cocolab.graph.operators.base import with_rank

# What each calls its input, scale, shift and epsilon.
GROUP_NORMS = {
    "aten.group_norm.default": ("input", "weight", "bias", "eps"),
    "aten.instance_norm.default": ("input", "weight", "bias", "eps"),
    "onnx.GroupNormalization": ("X", "scale", "bias", "epsilon"),
    "onnx.InstanceNormalization": ("input", "scale", "B", "epsilon"),
}
# Exporters write a GroupNorm as a reshape to groups, an instance norm, and then these.
AFTER_INSTANCE_NORM = ("reshape", "mul", "add")
_USUAL_EPSILON = 1e-5


class GroupNorm(NamedTuple):
    x: str
    groups: int
    scale: Tensor  # these two by channel
    shift: Tensor
    eps: float
    label: str


def is_stateless(graph: Graph, node: Node) -> bool:
    """Whether it has fixed weights, and no running statistics to use or to keep."""
    weights = (node.attrs.get(name) for name in GROUP_NORMS[node.op][1:3])
    are_fixed = all(ref.name in graph.constants for ref in weights if ref)
    return are_fixed and node.attrs.get("running_mean") is None


def as_group_norm(editor: Editor, node: Node) -> str | None:
    norm = _called(editor, node) if node.op in GROUP_NORMS else _exported(editor, node)
    if norm is None:
        return None
    samples, channels, *sides = shape = editor.shape(norm.x)
    picture = editor.reshaped(norm.x, samples, channels, math.prod(sides[:-1]), *sides[-1:] or [1])
    affine = (editor.constant(weight, like=node.name) for weight in (norm.scale, norm.shift))
    spelled = "instance_norm" if norm.groups == channels else "group_norm"
    settings = {"groups": norm.groups, "eps": norm.eps, "spelled": spelled}
    result = editor.emit("group_norm", picture, *affine, layer=norm.label, **settings)
    return editor.reshaped(result, *shape)


def _called(editor: Editor, node: Node) -> GroupNorm | None:
    x, scale, shift, epsilon = (node.attrs.get(name) for name in GROUP_NORMS[node.op])
    if x is None or not editor.are_floats(node.name, *node.inputs):
        return None
    channels, constants = editor.shape(x.name)[1], editor.graph.constants
    # Before opset 21, the channels of one of ONNX's groups shared their weights.
    scale, shift = (
        _by_channel(constants[ref.name] if ref else torch.full((1,), neutral), channels)
        for ref, neutral in ((scale, 1.0), (shift, 0.0))
    )
    groups = node.attrs.get("num_groups", channels)
    epsilon = _USUAL_EPSILON if epsilon is None else epsilon
    return GroupNorm(x.name, groups, scale, shift, epsilon, node.label)


def _exported(editor: Editor, node: Node) -> GroupNorm | None:
    if not editor.are_floats(node.name, *node.inputs):
        return None
    if node.op == "reshape":
        return _between_reshapes(editor, node)
    shape = editor.shape(node.name)
    for x, other in (node.inputs, node.inputs[::-1]):
        before = editor.made_by(x, "reshape", *["mul"] * (node.op == "add"))
        sides = with_rank(editor.shape(other), len(shape))
        is_by_channel = editor.are_weights(other) and math.prod(sides[:1] + sides[2:]) == 1
        if before and is_by_channel and editor.shape(x) == shape:
            if (norm := _exported(editor, before)) is None:
                return None
            weight = editor.graph.constants[other].flatten()
            if node.op == "add":
                return norm._replace(shift=norm.shift + weight)
            return norm._replace(scale=norm.scale * weight, shift=norm.shift * weight)
    return None


def _between_reshapes(editor: Editor, node: Node) -> GroupNorm | None:
    call = editor.made_by(node.inputs[0], *GROUP_NORMS)
    inner = _called(editor, call) if call and is_stateless(editor.graph, call) else None
    if inner is None or (first := editor.made_by(inner.x, "reshape")) is None:
        return None
    shape, grouped = editor.shape(node.name), editor.shape(inner.x)
    if len(shape) < 2 or editor.shape(first.inputs[0]) != shape:
        return None
    if shape[0] != grouped[0] or shape[1] % grouped[1]:
        return None
    scale, shift = (_by_channel(weight, shape[1]) for weight in (inner.scale, inner.shift))
    return inner._replace(x=first.inputs[0], scale=scale, shift=shift)


def _by_channel(weight: Tensor, channels: int) -> Tensor:
    return weight.repeat_interleave(channels // len(weight))
