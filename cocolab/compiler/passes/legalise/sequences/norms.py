"""Finds what normalises along some axes: LayerNorm, RMSNorm and softmax."""

from typing import NamedTuple

import torch

from cocolab.compiler.passes.editor import Editor, named
from cocolab.compiler.passes.legalise.reductions import Over
from cocolab.compiler.passes.legalise.sequences.views import Axes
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
NORMS = (*_STANDARDISING, *_SOFTMAXES)
_ONE_AXIS_SINCE = 13  # before this opset, a softmax spans all axes from its own on


class Norm(NamedTuple):
    kind: str
    x: str
    axes: Axes
    affine: tuple[str | None, ...] = ()  # the scale and the shift, where it may have them
    eps: float = 0.0


def norm_of(editor: Editor, node: Node) -> Norm | None:
    """Return the norm that the node completes, if the kernel for tokens can take its weights."""
    if (norm := _written_out(editor, node) if node.op == "mul" else _called(editor, node)) is None:
        return None
    features = norm.axes.sides(editor.shape(norm.x))[1]
    fit = (editor.are_weights(n) and editor.shape(n) == features for n in norm.affine if n)
    return norm if all(fit) else None


def as_reductions(editor: Editor, node: Node) -> str | None:
    """Emit a norm as reductions and arithmetic, which take any rows and any weights."""
    if (norm := _called(editor, node)) is None:
        return None
    over, emit = Over(editor, norm.axes.features), editor.emit
    if "softmax" in norm.kind:
        return getattr(over, norm.kind)(norm.x)
    x = over.centred(norm.x) if norm.kind == "layer_norm" else norm.x
    deviation = emit("sqrt", emit("add", over.mean_square(x), editor.filled((), norm.eps)))
    result = emit("mul", x, emit("reciprocal", deviation))
    for op, weight in zip(("mul", "add"), norm.affine, strict=True):
        result = emit(op, result, weight) if weight else result
    return result


def _called(editor: Editor, node: Node) -> Norm | None:
    if node.op not in NORMS or not editor.are_floats(node.name, *node.inputs):
        return None
    attrs, rank = node.attrs, len(editor.shape(node.name))
    if not rank:
        return None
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
    epsilon = torch.finfo(torch.float32).eps if attrs[eps] is None else attrs[eps]
    return Norm(kind, attrs[x].name, axes, affine, epsilon)


def _written_out(editor: Editor, node: Node) -> Norm | None:
    """Match `x * rsqrt(mean(x²) + eps)`, perhaps times a weight: the RMSNorm of Llama and T5."""
    if not editor.are_floats(node.name, *node.inputs) or not (shape := editor.shape(node.name)):
        return None
    for x, factor in (node.inputs, node.inputs[::-1]):
        if editor.shape(x) != shape:
            continue
        if (eps := _epsilon_of(editor, factor, x)) is not None:
            return Norm("rms_norm", x, Axes.ending_in(1, len(shape)), (None, None), eps)
        is_a_scale = editor.are_weights(factor) and editor.shape(factor) == shape[-1:]
        if is_a_scale and (inner := editor.made_by(x, "mul")):
            norm = _written_out(editor, inner)
            return norm._replace(affine=(factor, None)) if norm and not any(norm.affine) else None
    return None


def _epsilon_of(editor: Editor, factor: str, x: str) -> float | None:
    """Return `eps`, if the factor is `rsqrt(mean(x²) + eps)`."""
    root = editor.made_by(factor, "aten.rsqrt.default")
    if root is None or (total := editor.made_by(root.inputs[0], "add")) is None:
        return None
    for mean, eps in (total.inputs, total.inputs[::-1]):
        if _is_mean_square(editor, mean, x):
            return editor.number(eps)
    return None


def _is_mean_square(editor: Editor, name: str, x: str) -> bool:
    mean = editor.made_by(name, "aten.mean.dim")
    if mean is None or not mean.attrs["keepdim"]:
        return False
    if list(mean.attrs["dim"] or ()) not in ([-1], [len(editor.shape(x)) - 1]):
        return False
    if power := editor.made_by(mean.inputs[0], "pow"):
        return power.inputs == (x,) and power.attrs["exponent"] == 2
    product = editor.made_by(mean.inputs[0], "mul")
    return product is not None and product.inputs == (x, x)
