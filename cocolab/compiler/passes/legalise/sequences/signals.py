"""Takes `[sample, channel, time]` for pictures of one row, so that 1-D layers use 2-D kernels."""

from typing import Any

from cocolab.compiler.passes.editor import Editor, named
from cocolab.compiler.passes.legalise.elementwise import is_arithmetic
from cocolab.compiler.passes.legalise.sequences.gates import without_gated_units
from cocolab.graph import Graph, Node
from cocolab.graph.node import Shape
from cocolab.graph.operators.movement import WHOLE

_POOLS = {"aten.max_pool1d.default": "max_pool2d", "aten.avg_pool1d.default": "avg_pool2d"}
_MOVES = ("slice", "pad", "concat", "reshape")


def signals_as_pictures(graph: Graph) -> Graph:
    """Lift each 1-D convolution to 2-D, with what follows it, so that this can fold and fuse."""
    editor = Editor(without_gated_units(graph))
    pictures: dict[str, str] = {}

    def picture_of(name: str) -> str:
        return pictures.get(name) or editor.reshaped(name, *_with_a_row(editor.shape(name)))

    for node in editor:
        if not editor.are_floats(node.name) or len(shape := editor.shape(node.name)) != 3:
            continue
        follows = not pictures.keys().isdisjoint(node.inputs)
        if (layer := _convolution(editor, node)) is not None:
            x, weight, bias, attrs = layer
            operands = picture_of(x), picture_of(weight), *filter(None, [bias])
            lifted = editor.add("conv2d", *operands, **attrs)
        elif not follows:
            continue
        elif node.op in _POOLS:
            lifted = editor.add(_POOLS[node.op], picture_of(node.inputs[0]), **_pool(node))
        elif node.op == "aten.adaptive_avg_pool1d.default":
            lifted = editor.add(
                "adaptive_avg_pool2d", picture_of(node.inputs[0]), size=(1, shape[2])
            )
        elif node.op == "batch_norm":
            lifted = editor.again(
                [picture_of(node.inputs[0]), *node.inputs[1:]], _with_a_row(shape)
            )
        elif (move := _move(editor, node)) is not None:
            lifted = editor.add(node.op, *map(picture_of, node.inputs), **move)
        elif is_arithmetic(editor.graph, node):
            lifted = editor.again(list(map(picture_of, node.inputs)), _with_a_row(shape))
        else:
            continue
        pictures[node.name] = lifted
        editor.redefined(lifted)
    return editor.finished()


def _with_a_row(shape: Shape) -> Shape:
    return (*shape[:-1], 1, shape[-1]) if shape else ()


def _convolution(editor: Editor, node: Node) -> tuple[str, str, str | None, dict[str, Any]] | None:
    attrs = node.attrs
    if node.op.startswith("aten.conv1d."):
        names = "input", "weight", "bias", "stride", "dilation", "groups"
    elif node.op == "onnx.Conv" and attrs.get("auto_pad", "NOTSET") == "NOTSET":
        names = "X", "W", "B", "strides", "dilations", "group"
    else:
        return None
    x, weight, bias, stride, dilation, groups = (attrs.get(name, ()) for name in names)
    if not editor.are_floats(*node.inputs):
        return None
    (stride,), (dilation,) = stride or [1], dilation or [1]
    padding = attrs.get("pads") or attrs.get("padding", [0])
    if isinstance(padding, str):
        reach = dilation * (editor.shape(weight.name)[2] - 1) * (padding == "same")
        padding = reach // 2, reach - reach // 2
    geometry = {
        "stride": (1, stride),
        "dilation": (1, dilation),
        "padding": (0, padding[0], 0, padding[-1]),
        "groups": groups,
        "spelled": "conv1d",
    }
    return x.name, weight.name, named(bias or None), geometry


def _move(editor: Editor, node: Node) -> dict[str, Any] | None:
    """Lift the attributes of a crop, a pad or the like, as causal convolutions have."""
    attrs, shape = node.attrs, editor.shape(node.name)
    if node.op not in _MOVES or not editor.are_floats(*node.inputs):
        return None
    if node.op == "slice":
        return {"index": (*attrs["index"][:2], WHOLE, attrs["index"][2])}
    if node.op == "pad":
        return {**attrs, "widths": (*attrs["widths"][:2], (0, 0), attrs["widths"][2])}
    if node.op == "concat":
        return dict(attrs) if attrs["axis"] == 1 else None
    return {"shape": _with_a_row(shape)} if editor.shape(node.inputs[0]) == shape else None


def _pool(node: Node) -> dict[str, Any]:
    attrs = node.attrs
    (taps,), (padding,) = attrs["kernel_size"], attrs["padding"]
    counting = {"count_padding": attrs["count_include_pad"]} if "avg" in node.op else {}
    return {
        "taps": (1, taps),
        "stride": (1, *(attrs["stride"] or [taps])),
        "padding": (0, padding, 0, padding),
        "dilation": (1, *attrs.get("dilation", [1])),
        "ceil_mode": attrs["ceil_mode"],
        **counting,
    }
