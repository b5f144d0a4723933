"""Writes the pools that importing left as calls, of any rank, as the operator `pool`."""

from functools import partial
from typing import Any

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise.reductions import lp_norm
from cocolab.graph import Node
from cocolab.graph.calls.references.sliding import Sliding
from cocolab.graph.windows import Window

# The kind of each, and how many axes it has. In ONNX those are all but the first two.
TORCH_POOLS: dict[str, tuple[str, int | None]] = {
    f"aten.{name.format(axes)}.default": (kind, axes)
    for kind, names in (
        ("max", ("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")),
        ("mean", ("avg_pool{}d", "adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")),
    )
    for name in names
    for axes in (1, 2, 3)
}
ONNX_POOLS: dict[str, tuple[str, int | None]] = {
    "onnx.MaxPool": ("max", None),
    "onnx.AveragePool": ("mean", None),
    "onnx.LpPool": ("sum", None),
}


def as_pool(editor: Editor, node: Node) -> str | None:
    if not editor.are_floats(node.name):  # as the places of the maxima are not
        return None
    call, _ = editor.call_behind(node)
    (kind, axes), attrs, (x,) = (TORCH_POOLS | ONNX_POOLS)[call.op], call.attrs, call.inputs
    windows = _in_torch(attrs, axes) if axes else _in_onnx(attrs, editor.shape(x)[2:])
    if any(min(window.before, window.after) < 0 for window in windows):
        return None
    pooled = partial(
        editor.emit,
        "pool",
        size=editor.shape(node.name)[-(axes or len(windows)) :],
        windows=windows,
        count_padding=kind == "mean" and bool(attrs.get("count_include_pad", True)),
        spelled=call.op,
    )
    if call.op == "onnx.LpPool":
        return lp_norm(editor, x, attrs["p"], partial(pooled, kind="sum"))
    if divisor := attrs.get("divisor_override"):
        return editor.emit("div", pooled(x, kind="sum"), editor.filled((), divisor))
    return pooled(x, kind=kind)


def _in_torch(attrs: Any, axes: int) -> tuple[Window, ...]:
    def each(name: str, default: Any) -> list[int]:
        given = attrs.get(name) or default
        numbers = [given] if isinstance(given, int) else list(given)
        return numbers * (axes // len(numbers))

    if "kernel_size" not in attrs:
        return ()
    taps, padding = each("kernel_size", None), each("padding", 0)
    return tuple(map(Window, taps, each("stride", taps), each("dilation", 1), padding, padding))


def _in_onnx(attrs: Any, sides: tuple[int, ...]) -> tuple[Window, ...]:
    given = (attrs.get(name) for name in ("kernel_shape", "strides", "dilations", "pads"))
    sliding = Sliding.of(*given).over(sides, attrs.get("auto_pad", "NOTSET"))
    before, after = zip(*sliding.margins, strict=True)
    return tuple(map(Window, sliding.kernel, sliding.strides, sliding.dilations, before, after))
