"""Recognises embeddings, and the other calls that pick elements by computed indices.

Each is read as a walk over its result, in which the data and the indices move by strides.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from cocolab.compiler.passes.editor import Editor
from cocolab.graph import Graph, Node
from cocolab.graph.node import Shape, is_static, refs_in
from cocolab.graph.operators import broadcast_shapes
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.legalised import wrapped
from cocolab.graph.pieces import strides_of


class Pick(NamedTuple):
    """One index, and the axis of the data that it picks from."""

    axis: int
    operand: int  # which of the call's inputs
    strides: Sequence[int]
    start: int = 0


class Lookup(NamedTuple):
    shape: Shape  # of the walk, which is the result's but for sides of 1
    strides: Sequence[int]  # of the data
    picks: Sequence[Pick]
    data: int = 0  # which of the call's inputs
    from_the_end: bool = True  # whether a negative index counts back


def _strides(shape: Shape) -> list[int]:
    """Those of a plain tensor. A side of 1 has 0, so that it broadcasts."""
    return [step * (side > 1) for step, side in zip(strides_of(shape), shape, strict=True)]


def _by_indices(graph: Graph, node: Node, data: Shape, indices: dict[int, str]) -> Lookup:
    """Index some axes as NumPy does. The indices' shape comes first, unless they are neighbours."""
    shapes = {axis: graph.types[name].shape for axis, name in indices.items()}
    common, kept = broadcast_shapes(*shapes.values()), sorted({*range(len(data))} - shapes.keys())
    at = min(shapes) if max(shapes) - min(shapes) < len(shapes) else 0

    def inserted(middle: Sequence[int], around: Sequence[int]) -> tuple[int, ...]:
        return *around[:at], *middle, *around[at:]

    def pick(axis: int) -> Pick:
        own = _strides(with_rank(shapes[axis], len(common)))
        return Pick(axis, node.inputs.index(indices[axis]), inserted(own, [0] * len(kept)))

    strides = inserted([0] * len(common), [_strides(data)[axis] for axis in kept])
    return Lookup(
        inserted(common, [data[axis] for axis in kept]), strides, list(map(pick, indices))
    )


def _slices(graph: Graph, node: Node, data: Shape, indices: Any) -> Lookup:
    return _by_indices(graph, node, data, {_axis(node) % len(data): indices.name})


def _indexed(graph: Graph, node: Node, data: Shape, indices: Any) -> Lookup:
    return _by_indices(graph, node, data, {axis: x.name for axis, x in enumerate(indices) if x})


def _elements(graph: Graph, node: Node, data: Shape, indices: Any) -> Lookup | None:
    """Each element has an index of its own, and on the other axes lies where it lay."""
    shape, own = graph.types[node.name].shape, graph.types[indices.name].shape
    if _axis(node) is None or not len(data) == len(own) == len(shape):
        return None
    axis, strides = _axis(node) % len(data), _strides(data)
    strides[axis], broadcasts = 0, node.op == "aten.take_along_dim.default"
    others = (n for n in range(len(data)) if n != axis and not (broadcasts and data[n] == 1))
    if any(shape[n] > data[n] for n in others) or not (broadcasts or shape == own):
        return None
    return Lookup(shape, strides, [Pick(axis, node.inputs.index(indices.name), _strides(own))])


def _tuples(graph: Graph, node: Node, data: Shape, indices: Any) -> Lookup | None:
    """The last axis of the indices holds one for each axis of the data that follows its batch."""
    own, batch = graph.types[indices.name].shape, node.attrs.get("batch_dims") or 0
    if not 0 <= batch < len(own) or own[:batch] != data[:batch] or batch + own[-1] > len(data):
        return None
    end, steps = batch + own[-1], _strides(data)
    walk = [*_strides(own)[:-1], *[0] * len(data[end:])]
    picks = [Pick(batch + n, node.inputs.index(indices.name), walk, n) for n in range(own[-1])]
    strides = *steps[:batch], *[0] * len(own[batch:-1]), *steps[end:]
    return Lookup((*own[:-1], *data[end:]), strides, picks)


def _axis(node: Node) -> Any:
    if node.op == "aten.embedding.default":
        return 0
    return node.attrs.get("dim", node.attrs.get("axis"))


class Spelling(NamedTuple):
    read: Callable[[Graph, Node, Shape, Any], Lookup | None]
    data: str  # these two name its arguments
    indices: str
    from_the_end: bool = True


LOOKUPS = {
    "aten.embedding.default": Spelling(_slices, "weight", "indices", from_the_end=False),
    "aten.index_select.default": Spelling(_slices, "self", "index", from_the_end=False),
    "aten.index.Tensor": Spelling(_indexed, "self", "indices"),
    "aten.gather.default": Spelling(_elements, "self", "index", from_the_end=False),
    "aten.take_along_dim.default": Spelling(_elements, "self", "indices", from_the_end=False),
    "onnx.Gather": Spelling(_slices, "data", "indices"),
    "onnx.GatherElements": Spelling(_elements, "data", "indices"),
    "onnx.GatherND": Spelling(_tuples, "data", "indices"),
}


def is_lookup(graph: Graph, node: Node) -> bool:
    """Whether its sizes are known, and it is no move: that has fixed indices into computed data."""
    spelling, known = LOOKUPS[node.op], graph.constants
    has_fixed_indices = all(name in known for name in refs_in(node.attrs[spelling.indices]))
    is_a_move = has_fixed_indices and node.attrs[spelling.data].name not in known
    return not is_a_move and all(is_static(graph.types[x]) for x in (node.name, *node.inputs))


def as_gather(editor: Editor, node: Node) -> str | None:
    """Emit the call with its walk, unless the kernel could then leave one of its tensors."""
    graph, spelling = editor.graph, LOOKUPS[node.op]
    name, indices = node.attrs[spelling.data].name, node.attrs[spelling.indices]
    data = editor.shape(name)
    if not -len(data) <= (_axis(node) or 0) < len(data):
        return None
    if any(graph.types[x].dtype not in (torch.int32, torch.int64) for x in refs_in(indices)):
        return None
    lookup = spelling.read(graph, node, data, indices)
    if lookup is None or math.prod(lookup.shape) != graph.types[node.name].size:
        return None
    lookup = lookup._replace(data=node.inputs.index(name), from_the_end=spelling.from_the_end)
    return editor.emit_like(wrapped(node, "gather", lookup=lookup))
