"""Batches for an ONNX file that fixes its own, as most do at 1.

The answer is that of each sample, joined along the first axis. Where no operator can mix samples,
the graph is lifted to take them all at once. Where one might, they are run apart.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from cocolab.graph.batch_independence import keeps_rows_apart
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import Node, Ref, TensorType, fill
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.sizes import symbol


def lifted(graph: Graph) -> Graph | None:
    """The bound graph with a free batch, or None if that is not sure to give the same answers.

    Each value that depends on an input must have one sample after another along its first axis.
    A reshape keeps that order, and any other node must treat each row of that axis on its own.
    """
    fixed = _fixed_batch(graph)
    if not fixed:
        return None
    taken = {s.symbol for x in graph.inputs for s in x.shape or () if isinstance(s, Free)}
    batch = "batch" + "_" * max(map(len, taken)) if "batch" in taken else "batch"
    varying, nodes = {source.name for source in graph.inputs}, []
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            rows = _rows(graph.types.get(node.name))
            if not rows or rows % fixed or not keeps_rows_apart(node, graph, varying):
                return None
            varying.add(node.name)
            if node.op in ("reshape", "expand"):
                others = with_rank(node.attrs["shape"], len(graph.types[node.name].shape))[1:]
                shape = (symbol(batch) * (rows // fixed), *others)
                node = replace(node, attrs={**node.attrs, "shape": shape})
        nodes.append(node)
    if not all(
        name in varying and _rows(graph.types[name]) == fixed for name in graph.output_names
    ):
        return None
    return _with_batch(replace(graph, nodes=nodes), Free(batch, least=1))


def takes_one_sample(graph: Graph) -> bool:
    """Whether it takes and gives one sample, so that a batch can be run a sample at a time."""
    rows = (_rows(graph.types.get(name)) for name in graph.output_names)
    return _fixed_batch(graph) == 1 and set(rows) == {1}


def samples_to_run_apart(graph: Graph, inputs: Mapping[str, Tensor]) -> int:
    """How many samples are given to a graph that takes and gives just one, or else 0."""
    if not takes_one_sample(graph):
        return 0
    first, *others = (tensor.shape[0] if tensor.ndim else 0 for tensor in inputs.values())
    return first if first > 1 and all(other == first for other in others) else 0


def repeated(graph: Graph, count: int) -> Graph:
    """A graph for so many samples, with a copy of the nodes for each."""
    nodes, names = [], [source.name for source in graph.inputs] + [n.name for n in graph.nodes]
    for sample in range(count):
        own = {name: f"{name}[{sample}]" for name in names}
        for source in graph.inputs:
            index = ((sample, sample + 1, 1), *[WHOLE] * (len(source.shape or ()) - 1))
            nodes.append(Node(own[source.name], "slice", (source.name,), {"index": index}))
        nodes += [replace(node.reading(own), name=own[node.name]) for node in graph.nodes]
    for name in dict.fromkeys(graph.output_names):
        parts = tuple(name if name in graph.constants else f"{name}[{n}]" for n in range(count))
        nodes.append(Node(f"%{name}[:]", "concat", parts, {"axis": 0}))
    result = fill(graph.result, lambda name: Ref(f"%{name}[:]"))
    return _with_batch(replace(graph, nodes=nodes, result=result), count)


def _fixed_batch(graph: Graph) -> int:
    """The size that an ONNX file gives to the first axis of all its inputs, or else 0."""
    shapes = [source.shape or () for source in graph.inputs]
    sizes = {shape[0] if len(shape) > 1 else 0 for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 and graph.opset is not None else 0
    return size if isinstance(size, int) else 0


def _rows(kind: Any) -> int:
    """The size of the first axis, of a tensor or of all in a list, or 0 if it is no number."""
    if isinstance(kind, list | tuple):
        sizes = set(map(_rows, kind))
        return sizes.pop() if len(sizes) == 1 else 0
    is_known = isinstance(kind, TensorType) and kind.shape and type(kind.shape[0]) is int
    return kind.shape[0] if is_known else 0


def _with_batch(graph: Graph, size: int | Free) -> Graph:
    def declared(sources: tuple[Input, ...]) -> tuple[Input, ...]:
        return tuple(replace(s, shape=s.shape and (size, *s.shape[1:])) for s in sources)

    return replace(graph, inputs=declared(graph.inputs), outputs=declared(graph.outputs), types={})
