"""Recognises the calls that move elements about, and those that resize or pad a picture."""

from typing import Any

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.pictures import are_pictures, maps_plane_to_plane
from cocolab.graph import Graph, Node, Ref
from cocolab.graph.node import is_static, refs_in
from cocolab.graph.operators.legalised import wrapped
from cocolab.graph.operators.movement import WHOLE

PIXEL_SHUFFLE = "aten.pixel_shuffle.default"
SHUFFLES = (PIXEL_SHUFFLE, "onnx.DepthToSpace")
# How far from the nearest pixel each may read: by the call for torch, by its mode for ONNX.
_TORCH_REACH = {
    "aten.upsample_nearest2d.vec": 0,
    "aten._upsample_nearest_exact2d.vec": 0,
    "aten.upsample_bilinear2d.vec": 1,
    "aten.upsample_bicubic2d.vec": 2,
}
_ONNX_REACH = {"nearest": 0, "linear": 1, "cubic": 2}
_ONNX_RESIZES = ("onnx.Resize", "onnx.Upsample")
RESAMPLINGS = ("aten.pad.default", "onnx.Pad", *_ONNX_RESIZES, *_TORCH_REACH)
_UNBIND = "aten.unbind.int"
# What each calls its axis.
SPLITS = {
    "aten.chunk.default": "dim",
    "aten.split.Tensor": "dim",
    "aten.split_with_sizes.default": "dim",
    "onnx.Split": "axis",
    _UNBIND: "dim",
}
# Each copies elements of its data or writes zeros, as its other arguments say.
_TORCH_CALLS = """_upsample_nearest_exact1d _upsample_nearest_exact3d channel_shuffle column_stack
    copy diag diag_embed diagonal dstack embedding flip fliplr flipud gather im2col index
    index_select native_channel_shuffle pad pixel_shuffle pixel_unshuffle repeat repeat_interleave
    roll rot90 select_scatter slice_scatter stack take take_along_dim tile tril triu unfold
    upsample_nearest1d upsample_nearest3d"""
_ONNX_CALLS = """CenterCropPad DepthToSpace Gather GatherElements GatherND Pad Slice SpaceToDepth
    Tile Trilu"""
_MOVING = {f"aten.{name}" for name in _TORCH_CALLS.split()}
_MOVING |= {f"onnx.{name}" for name in _ONNX_CALLS.split()}
_DATA = ("self", "src", "tensors", "weight", "data", "input", "input_data")  # the calls' names
# Each repeats one number, and takes at most a shape from its input.
FILLS = {
    f"aten.{form.format(name)}.default": number
    for name, number in (("zeros", 0), ("ones", 1), ("full", None))
    for form in ("{}", "{}_like", "new_{}")
} | {"aten.fill.Scalar": None, "aten.fill.Tensor": None}


def data_moved_by(graph: Graph, node: Node) -> list[str]:
    """If a call only moves elements, to places that are known now, name the moved tensors."""
    if ".".join(node.op.split(".")[:2]) not in _MOVING:
        return []
    data = list(dict.fromkeys(refs_in([node.attrs.get(name) for name in _DATA])))
    settings = refs_in([value for name, value in node.attrs.items() if name not in _DATA])
    if not all(name in graph.constants and name not in data for name in settings):
        return []
    fills = [node.attrs.get("value"), *numbers_of(graph, node, "constant_value")]
    adds_only_zeros = all(fill is None or str(float(fill)) == "0.0" for fill in fills)  # not -0.0
    has_one_type = all(graph.types[x].dtype == graph.types[node.name].dtype for x in data)
    return data if adds_only_zeros and has_one_type else []


def is_pixel_shuffle(graph: Graph, node: Node) -> bool:
    return are_pictures(graph, node.name, node.inputs[0]) and node.attrs.get("mode", "CRD") == "CRD"


def as_pixel_shuffle(editor: Editor, node: Node) -> str:
    factor = editor.shape(node.name)[2] // editor.shape(node.inputs[0])[2]
    return editor.emit("pixel_shuffle", node.inputs[0], factor=factor, spelled=node.op)


def is_resampling(graph: Graph, node: Node) -> bool:
    """Whether each plane comes from its own source plane alone, with nothing added."""
    if not are_pictures(graph, node.name, node.inputs[0]) or not maps_plane_to_plane(graph, node):
        return False
    attrs = node.attrs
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


def as_resample(editor: Editor, node: Node) -> str:
    by_mode = node.op in _ONNX_RESIZES
    reach = _ONNX_REACH[node.attrs["mode"]] if by_mode else _TORCH_REACH.get(node.op, 0)
    return editor.emit_like(wrapped(node, "resample", reach=reach))


def is_split_of_pictures(graph: Graph, node: Node) -> bool:
    is_known = is_static(graph.types[node.name]) and are_pictures(graph, node.inputs[0])
    return is_known and node.attrs[SPLITS[node.op]] % 4 != 0


def as_slice(editor: Editor, item: Node) -> str | None:
    part = as_a_slice(editor, item)
    return editor.emit_like(part) if part else None


def as_a_slice(editor: Editor, item: Node) -> Node | None:
    """If a node is an item of a split, the slice that gives the same."""
    types = editor.graph.types
    split = editor.made_by(item.inputs[0], *SPLITS) if item.op == "operator.getitem" else None
    if split is None or not is_static(parts := types[split.name]):
        return None
    source, number = split.attrs.get("self") or split.attrs["input"], item.attrs["args"][1]
    axis, index = split.attrs[SPLITS[split.op]], list[Any]([WHOLE] * len(editor.shape(source.name)))
    if split.op == _UNBIND:
        index[axis] = number
    else:
        start = sum(part.shape[axis] for part in parts[:number])
        index[axis] = start, start + parts[number].shape[axis], 1
    return Node(item.name, "slice", (source.name,), {"index": tuple(index)}, split.label)


def numbers_of(graph: Graph, node: Node, argument: str) -> list[Any]:
    """Return the numbers in an attribute or a constant input, or none if it is not given."""
    value = node.attrs.get(argument)
    if isinstance(value, Ref):
        return graph.constants[value.name].flatten().tolist()
    return list(value or ())
