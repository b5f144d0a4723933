"""Finds the 1x1 layers that gain by running two as one step. See `kernels/convolution/pairs.py`."""

from collections.abc import Mapping

from cocolab.compiler.cpu.formats import is_matrix_product
from cocolab.compiler.flags import Flags
from cocolab.graph import Graph, Node
from cocolab.graph.operators import windows_of
from cocolab.graph.windows import Window
from cocolab.storage import Storage

# The tensor between them must be too large for the second cache. Its share of one run of vectors,
# and the weights, which are read again for each run, must not be.
FEWEST_BYTES_BETWEEN, MOST_CHANNELS_BETWEEN, MOST_WEIGHTS = 2**21, 512, 2**15
WIDENING = 2


def pairs_in(graph: Graph, storages: Mapping[str, Storage], flags: Flags) -> set[str]:
    """The name of each pair's first layer. Its second follows it at once."""
    if not (flags.fuse and flags.vectorize) or flags.precision != "float32":
        return set()

    def is_pointwise(node: Node) -> bool:
        if node.op != "conv2d" or node.name not in storages or node.attrs["groups"] > 1:
            return False
        if is_matrix_product(graph, flags, node):
            return False
        windows = windows_of(node, graph.types[node.inputs[1]].shape)
        is_bare = not node.attrs.keys() & {"residual", "pool"}
        return is_bare and windows == (Window(), Window())

    readers, firsts = graph.readers(), set[str]()
    for first, second in zip(graph.nodes, graph.nodes[1:], strict=False):
        is_private = readers[first.name] == [second] and first.name not in graph.output_names
        if not (is_private and is_pointwise(first) and is_pointwise(second)):
            continue
        stored = storages[first.name], storages[second.name]
        (between, given), made = stored[0].shape[:2], stored[1].shape[0]
        if (
            WIDENING * max(given, made) <= between <= MOST_CHANNELS_BETWEEN
            and graph.types[first.name].nbytes >= FEWEST_BYTES_BETWEEN
            and sum(each.weight.size for each in stored) <= MOST_WEIGHTS
        ):
            firsts.add(first.name)
    return firsts
