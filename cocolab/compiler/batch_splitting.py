"""Decides whether a batch may be cut up and run in parts."""

from cocolab.compiler.passes.legalise.calls import legaliser_of
from cocolab.compiler.passes.legalise.conv_transpose import TRANSPOSED
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.batch_independence import keeps_rows_apart
from cocolab.graph.operators import ELEMENTWISE, WEIGHTED, is_elementwise, is_random
from cocolab.graph.rewriting.queries import frozen, same_bits
from cocolab.support.torch_private import pytree


def gains_by_parts(whole: Graph, *, fast_math: bool) -> bool:
    """Whether running the batch in parts pays, and gives the same answer.

    Without a layer to work on them, parts cost more in calls than they save.
    And torch may give an element other last bits in a part than in the whole batch.
    """
    arithmetic = filter(is_elementwise, whole.nodes)
    is_steady = all(node.op in ELEMENTWISE and ELEMENTWISE[node.op].steady for node in arithmetic)
    has_layers = any(node.op in (*WEIGHTED, *TRANSPOSED, "matmul") for node in whole.nodes)
    return has_layers and (fast_math or is_steady)


def keeps_samples_apart(whole: Graph, part: Graph) -> bool:
    """Whether running `part` on slices of the batch, and joining the results, is running `whole`.

    Both are freshly bound from one graph. Any doubt means no.
    """
    same_result = pytree.tree_flatten(whole.result) == pytree.tree_flatten(part.result)
    if not same_result or len(whole.nodes) != len(part.nodes):
        return False
    batch, fewer = (graph.input_types[0].shape[0] for graph in (whole, part))
    # Every value must be one or the other: the same for all parts, or cut along its first axis.
    fixed = {name for name in whole.constants if _is_same_constant(name, whole, part)}
    sliced = {source.name for source in whole.inputs}

    def shrinks(name: str) -> bool:
        large, small = whole.types[name], part.types[name]
        if isinstance(large, list) and isinstance(small, list):  # the parts of a split
            return len(large) == len(small) and all(map(has_fewer_samples, large, small))
        return has_fewer_samples(large, small)

    def has_fewer_samples(large: object, small: object) -> bool:
        if not isinstance(large, TensorType) or large.shape[:1] != (batch,):
            return False
        return small == TensorType((fewer, *large.shape[1:]), large.dtype)

    def works_by_sample(node: Node) -> bool:
        known = all(name in sliced or name in fixed for name in node.inputs)
        if not known or sliced.isdisjoint(node.inputs) or not shrinks(node.name):
            return False
        return _works_on_each_picture(node, whole, fixed) or keeps_rows_apart(node, whole, sliced)

    if not all(map(shrinks, sliced)):
        return False
    for node, twin in zip(whole.nodes, part.nodes, strict=True):
        if (node.name, node.op, node.inputs) != (twin.name, twin.op, twin.inputs):
            return False
        is_same = frozen(node.attrs) == frozen(twin.attrs)
        if is_same and fixed.issuperset(node.inputs) and not is_random(node):
            fixed.add(node.name)
        elif (is_same or node.op == "reshape") and works_by_sample(node):
            sliced.add(node.name)
        else:
            return False
    return sliced.issuperset(whole.output_names)


def _is_same_constant(name: str, whole: Graph, part: Graph) -> bool:
    """Whether both graphs hold it. Binding may have worked it out from the size of the batch."""
    mine, theirs = whole.constants[name], part.constants.get(name)
    return mine is theirs or (theirs is not None and same_bits(mine, theirs))


def _works_on_each_picture(node: Node, graph: Graph, fixed: set[str]) -> bool:
    """Whether it is a call that legalises to work on each picture alone."""
    entry = legaliser_of(graph, node)
    return entry is not None and entry.by_sample and len(set(node.inputs) - fixed) == 1
