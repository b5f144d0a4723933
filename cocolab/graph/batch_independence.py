"""Whether a node treats each row of the first axis on its own, however many there are."""

from collections.abc import Collection
from typing import Any

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.operators import OPERATORS, is_elementwise
from cocolab.graph.operators.base import Batched

_FOR_EACH_SAMPLE = frozenset(
    """AveragePool Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN LpPool MaxPool SpaceToDepth""".split()  # noqa: SIM905
)
_ALONG_AN_AXIS = frozenset(
    """ArgMax ArgMin Gather Hardmax LayerNormalization LogSoftmax LpNormalization RMSNormalization
    Softmax Split TopK""".split()  # noqa: SIM905
)


def keeps_rows_apart(node: Node, graph: Graph, varying: Collection[str]) -> bool:
    """Whether each row of the result depends on that row of the inputs alone. Doubt means no.

    The `varying` values have rows, and all others are the same for each row.
    """
    if node.op == "operator.getitem":
        return isinstance(graph.types[node.inputs[0]], list | tuple)
    if not all(isinstance(graph.types.get(name), TensorType) for name in node.inputs):
        return False
    shapes = [graph.types[name].shape for name in node.inputs]
    result = getattr(graph.types[node.name], "shape", ())  # a call may give a list
    given = Batched(shapes, [name in varying for name in node.inputs], result)
    if node.op in OPERATORS:
        return OPERATORS[node.op].by_sample(node, given)
    if is_elementwise(node) or node.op == "onnx.PRelu":
        return given.all_line_up
    if node.op == "onnx.Gather" and given.varies == [False, True]:  # an embedding
        return node.attrs["axis"] == 0
    is_onnx = node.op.startswith("onnx.")
    return is_onnx and given.only_first_varies and _onnx_spares_first_axis(node, graph, shapes)


def _onnx_spares_first_axis(node: Node, graph: Graph, shapes: list[tuple[Any, ...]]) -> bool:
    kind, rank = node.op.removeprefix("onnx."), len(shapes[0])

    def numbers(argument: str) -> Any:
        """Read an attribute or a constant: [] if it is not given, and None if not known."""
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
