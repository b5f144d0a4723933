"""Whether a batch may be cut up and run in parts."""

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, TensorType
from cocolab.graph.operators import is_elementwise
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.layers import LAYERS
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.rewriting.queries import frozen, same_bits


def keeps_samples_apart(whole: Graph, part: Graph) -> bool:
    """Whether running `part` on slices of the batch, and joining the results, is running `whole`.

    Both are freshly bound from one trace. Any doubt means no.
    """
    batch, fewer = (graph.types[graph.inputs[0].name].shape[0] for graph in (whole, part))
    sliced = {source.name for source in whole.inputs} | {node.name for node in whole.nodes}

    def is_sliced(name: str) -> bool:
        large, small = whole.types[name], part.types.get(name)
        if name not in sliced or not isinstance(large, TensorType) or large.shape[:1] != (batch,):
            return False
        return small == TensorType((fewer, *large.shape[1:]), large.dtype)

    def works_by_sample(node: Node, twin: Node) -> bool:
        if (node.op, node.inputs) != (twin.op, twin.inputs):
            return False
        if node.op != "reshape" and frozen(node.attrs) != frozen(twin.attrs):
            return False
        rank = len(whole.types[node.name].shape)
        if is_elementwise(node):
            return all(suits_every_sample(name, rank) for name in node.inputs)
        if node.op == "concat":
            return node.attrs["axis"] != 0 and all(map(is_sliced, node.inputs))
        fixed = all(name in whole.constants for name in node.inputs[1:])
        return leaves_first_axis_alone(node, rank) and fixed and is_sliced(node.inputs[0])

    def suits_every_sample(name: str, rank: int) -> bool:
        if name not in whole.constants:
            return is_sliced(name) and len(whole.types[name].shape) == rank
        same = name in part.constants and same_bits(whole.constants[name], part.constants[name])
        return same and with_rank(whole.types[name].shape, rank)[0] == 1

    return (
        whole.result == part.result
        and len(whole.nodes) == len(part.nodes)
        and all(map(is_sliced, sliced.union(whole.output_names)))
        and all(map(works_by_sample, whole.nodes, part.nodes))
    )


def leaves_first_axis_alone(node: Node, rank: int) -> bool:
    match node.op:
        case "transpose":
            return node.attrs["order"][0] == 0
        case "slice":
            return node.attrs["index"][0] == WHOLE
        case "pad":
            return node.attrs["widths"][0] == (0, 0)
        case "linear":
            return rank > 1
    return node.op == "reshape" or (node.op in LAYERS and node.op != "matmul")
