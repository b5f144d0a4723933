"""Reads the calls that normalise along some axes: LayerNorm, RMSNorm and softmax."""

from typing import NamedTuple

import torch

from cocolab.compiler.sequences.editor import Editor, named
from cocolab.compiler.sequences.views import Axes
from cocolab.graph import Node

# Each call's kind, and what it names its input, scale, shift and epsilon.
_STANDARDISING = {
    "aten.layer_norm.default": ("layer_norm", "input", "weight", "bias", "eps"),
    "aten.rms_norm.default": ("rms_norm", "input", "weight", "", "eps"),
    "onnx.LayerNormalization": ("layer_norm", "X", "Scale", "B", "epsilon"),
    "onnx.RMSNormalization": ("rms_norm", "X", "scale", "", "epsilon"),
}
_SOFTMAXES = {
    **{f"aten.{kind}.int": kind for kind in ("softmax", "log_softmax")},
    **{f"aten._{kind}.default": kind for kind in ("softmax", "log_softmax")},
    "onnx.Softmax": "softmax",
    "onnx.LogSoftmax": "log_softmax",
}
_ONE_AXIS_SINCE = 13  # before this opset, a softmax spans all axes from its own on


class Norm(NamedTuple):
    kind: str
    x: str
    axes: Axes
    affine: tuple[str | None, ...] = ()  # the scale and the shift, where it may have them
    eps: float = 0.0


def norm_of(editor: Editor, node: Node) -> Norm | None:
    if node.op not in _STANDARDISING and node.op not in _SOFTMAXES:
        return None
    if not editor.are_floats(node.name, *node.inputs) or not editor.shape(node.name):
        return None
    attrs, shape = node.attrs, editor.shape(node.name)
    rank = len(shape)
    if "normalized_shape" in attrs:
        axis = rank - len(attrs["normalized_shape"])
    else:
        axis = attrs.get("dim", attrs.get("axis")) % rank
    axes = Axes.ending_in(rank - axis, rank)
    if node.op in _SOFTMAXES:
        if attrs.get("opset", _ONE_AXIS_SINCE) >= _ONE_AXIS_SINCE:
            axes = Axes(tuple(n for n in range(rank) if n != axis), (axis,))
        return Norm(_SOFTMAXES[node.op], node.inputs[0], axes)
    kind, x, scale, shift, eps = _STANDARDISING[node.op]
    affine = named(attrs.get(scale)), named(attrs.get(shift))
    if not all(editor.are_weights(n) and editor.shape(n) == shape[axis:] for n in affine if n):
        return None
    epsilon = torch.finfo(torch.float32).eps if attrs[eps] is None else attrs[eps]
    return Norm(kind, attrs[x].name, axes, affine, epsilon)
