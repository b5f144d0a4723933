"""Which of cocolab's own operators treat each sample on its own."""

from cocolab.graph.node import Node
from cocolab.graph.operators.layers import LAYERS
from cocolab.graph.operators.movement import WHOLE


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
