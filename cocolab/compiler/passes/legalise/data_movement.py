"""Knows the operators that move a picture's channels or pixels about, which tiles can follow."""

from typing import Any

from cocolab.graph import Graph, Node, Ref
from cocolab.graph.operators import suits_a_kernel

PIXEL_SHUFFLE = "aten.pixel_shuffle.default"
_TORCH_REACH = {
    "aten.upsample_nearest2d.vec": 0,
    "aten._upsample_nearest_exact2d.vec": 0,
    "aten.upsample_bilinear2d.vec": 1,
    "aten.upsample_bicubic2d.vec": 2,
}
_ONNX_REACH = {"nearest": 0, "linear": 1, "cubic": 2}
_ONNX_RESIZES = ("onnx.Resize", "onnx.Upsample")
_PADS = ("pad", "aten.pad.default", "onnx.Pad")
_SHUFFLES = (PIXEL_SHUFFLE, "onnx.DepthToSpace")
MOVES = ("concat", "slice", *_SHUFFLES, *_PADS, *_ONNX_RESIZES, *_TORCH_REACH)
# Past this, float32 could not number the pixels, which is how their sources are found.
_LONGEST_SIDE = 2**20


def kind_of_move(graph: Graph, node: Node) -> str | None:
    """One of "concat", "channels" (a slice of them), "shuffle" and "resample", if any fits."""
    if node.op not in MOVES:
        return None
    types = [graph.types[name] for name in (node.name, *pictures_of(node))]
    if not all(suits_a_kernel(t) and t.is_static and len(t.shape) == 4 for t in types):
        return None
    if node.op == "concat":
        return "concat" if node.attrs["axis"] == 1 else None
    if node.op in _SHUFFLES:
        return "shuffle" if node.attrs.get("mode", "CRD") == "CRD" else None
    result, source = (t.shape for t in types)
    if node.op == "slice" and (result[0], *result[2:]) == (source[0], *source[2:]):
        return "channels" if node.attrs["index"][1][2] == 1 else None
    is_fixed = all(name in graph.constants for name in node.inputs[1:])
    fits = is_fixed and result[:2] == source[:2] and max(source[2:]) <= _LONGEST_SIDE
    return "resample" if fits and _treats_planes_alike(graph, node) else None


def pictures_of(node: Node) -> tuple[str, ...]:
    """A move's other inputs only say how to move."""
    return node.inputs if node.op == "concat" else node.inputs[:1]


def reach_of(node: Node) -> int:
    """How far from the nearest pixel it may read."""
    if node.op in _ONNX_RESIZES:
        return _ONNX_REACH[node.attrs["mode"]]
    return _TORCH_REACH.get(node.op, 0)


def numbers_of(graph: Graph, node: Node, argument: str) -> list[Any]:
    """Those of an attribute or a constant input, or none if it is not given."""
    value = node.attrs.get(argument)
    if isinstance(value, Ref):
        return graph.constants[value.name].flatten().tolist()
    return list(value or ())


def _treats_planes_alike(graph: Graph, node: Node) -> bool:
    """Whether each plane comes from its own source plane alone, with nothing added but zeros."""
    attrs = node.attrs
    if node.op == "pad":
        return str(attrs["value"]) in ("0", "0.0")  # and not -0.0
    if node.op == "aten.pad.default":
        return attrs["mode"] != "constant" and not any(attrs["pad"][4:])
    if node.op == "onnx.Pad":
        pads = numbers_of(graph, node, "pads")
        return attrs["mode"] != "constant" and not attrs.get("axes") and pads[:2] == [0, 0]
    if node.op in _ONNX_RESIZES:
        axes = [axis % 4 for axis in attrs.get("axes") or range(4)]
        scales = zip(axes, numbers_of(graph, node, "scales"), strict=False)
        return (
            all(scale == 1 for axis, scale in scales if axis < 2)
            and attrs["mode"] in _ONNX_REACH
            and attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize"
            and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
            and not attrs.get("antialias")
            and -1 <= attrs.get("cubic_coeff_a", 0) <= 0  # others may distort a ramp too far
        )
    return True
