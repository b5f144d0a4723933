"""Whether a node treats each row of the first axis on its own, however many there are."""

from collections.abc import Collection
from typing import Any

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.operators import is_elementwise
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.layers import LAYERS
from cocolab.graph.operators.movement import WHOLE

_FOR_EACH_SAMPLE = frozenset(
    """AveragePool Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN LpPool MaxPool SpaceToDepth""".split()  # noqa: SIM905
)
_ALONG_AN_AXIS = frozenset(
    """ArgMax ArgMin Gather Hardmax LayerNormalization LogSoftmax LpNormalization RMSNormalization
    Softmax Split TopK""".split()  # noqa: SIM905
)
# These have an entry for each axis, and this one for an axis that they leave alone.
_UNTOUCHED_AXIS = {"transpose": ("order", 0), "slice": ("index", WHOLE), "pad": ("widths", (0, 0))}


def keeps_rows_apart(node: Node, graph: Graph, varying: Collection[str]) -> bool:
    """The `varying` values have rows, and all others are the same for each row. Doubt means no."""
    if node.op == "operator.getitem":
        return isinstance(graph.types[node.inputs[0]], list | tuple)
    kinds, result = [graph.types.get(name) for name in node.inputs], graph.types[node.name]
    if not all(isinstance(kind, TensorType) for kind in kinds):
        return False
    shapes = [graph.types[name].shape for name in node.inputs]
    varies = [name in varying for name in node.inputs]

    def lines_up(shape: tuple[Any, ...], has_rows: bool) -> bool:
        """Whether broadcasting pairs its rows with the result's, or gives it to each of them."""
        if has_rows:
            return len(shape) == len(result.shape) and shape[0] == result.shape[0]
        return with_rank(shape, len(result.shape))[0] == 1

    if is_elementwise(node) or node.op in ("expand", "onnx.PRelu"):
        return all(map(lines_up, shapes, varies))
    if node.op == "matmul":
        return (
            min(map(len, shapes)) > 1
            and len(result.shape) > 2
            and all(
                lines_up(shape, has_rows) or (len(shape) == 2 and not has_rows)
                for shape, has_rows in zip(shapes, varies, strict=True)
            )
        )
    if node.op == "concat":
        return node.attrs["axis"] != 0 and all(varies)
    if node.op == "onnx.Gather" and varies == [False, True]:  # an embedding
        return node.attrs["axis"] == 0
    if not varies[0] or any(varies[1:]):
        return False
    if node.op.startswith("onnx."):
        return _onnx_spares_first_axis(node, graph, shapes)
    if node.op in _UNTOUCHED_AXIS:
        attribute, untouched = _UNTOUCHED_AXIS[node.op]
        return node.attrs[attribute][0] == untouched
    return node.op == "reshape" or (node.op in LAYERS and len(shapes[0]) > 1)


def _onnx_spares_first_axis(node: Node, graph: Graph, shapes: list[tuple[Any, ...]]) -> bool:
    kind, rank = node.op.removeprefix("onnx."), len(shapes[0])

    def numbers(argument: str) -> Any:
        """Those of an attribute or a constant; [] if it is not given, and None if not known."""
        value = node.attrs.get(argument)
        if not isinstance(value, Ref):
            return [] if value is None else value
        return graph.constants[value.name].tolist() if value.name in graph.constants else None

    if kind in _FOR_EACH_SAMPLE:
        return node.attrs["outputs"] == 1  # the indices of a MaxPool count through the batch
    if kind in _ALONG_AN_AXIS:
        is_normalisation = kind.endswith("Normalization")
        spreads = not is_normalisation or all(len(shape) < rank for shape in shapes[1:])
        return node.attrs["axis"] % rank != 0 and spreads
    if kind.startswith("Reduce"):
        return bool(axes := numbers("axes")) and all(axis % rank for axis in axes)
    if numbers("axes") != []:
        return False
    if kind == "Pad":
        return bool(pads := numbers("pads")) and pads[0] == pads[rank] == 0
    if kind in ("Resize", "Upsample"):
        crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return bool(scales := numbers("scales")) and scales[0] == 1 and not crops
    return False
