"""Finds the nodes that only move elements, and says where each element goes."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise.data_movement import FILLS, as_a_slice, data_moved_by
from cocolab.graph import Node, Ref, TensorType
from cocolab.graph.node import Shape
from cocolab.graph.operators import run_checked
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.movement import as_python_index
from cocolab.graph.pieces import Piece, offsets_of, strides_of

_MOST_PROBED = 2**26  # elements, which take about 30 bytes each for a moment
_FIRST_NUMBER = 2**23  # from here on, an integer's bits are those of a normal float32


def as_a_move(editor: Editor, node: Node) -> tuple[Node, list[Piece]] | None:
    """If the node only moves elements: a node that does the same, and its pieces."""
    node = as_a_slice(editor, node) or node
    kinds = [editor.graph.types[name] for name in (node.name, *node.inputs)]
    if not all(isinstance(kind, TensorType) and kind.is_static for kind in kinds):
        return None
    if not kinds[0].size:
        return None
    if node.op in _OWN:
        return node, _OWN[node.op](editor, node, kinds[0].shape)
    pieces = _filled(editor, node) if node.op in FILLS else _probed(editor, node)
    return (node, pieces) if pieces else None


def pieces_of(move: Node) -> list[Piece]:
    """The pieces of a `move`, under the names that its inputs have now."""
    names = dict(zip(move.attrs["body"].inputs, move.inputs, strict=True))
    return [replace(piece, source=names[piece.source]) for piece in move.attrs["pieces"]]


def _reshape(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    return [Piece.whole(node.inputs[0], shape)]


def _transpose(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    reads = offsets_of(editor.shape(node.inputs[0]))
    turned = [reads[axis] for axis in node.attrs["order"]]
    return [Piece.between(node.inputs[0], turned, offsets_of(shape))]


def _slice(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    index = as_python_index(node.attrs["index"])
    pairs = zip(offsets_of(editor.shape(node.inputs[0])), index, strict=True)
    reads = [np.atleast_1d(axis[entry]) for axis, entry in pairs]
    return [Piece.between(node.inputs[0], reads, offsets_of(tuple(map(len, reads))))]


def _expand(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    return [_repeated(editor, node.inputs[0], offsets_of(shape))]


def _concat(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    axis, writes = node.attrs["axis"], offsets_of(shape)
    ends = np.cumsum([editor.shape(name)[axis] for name in node.inputs])
    return [
        _repeated(editor, name, [*writes[:axis], part, *writes[axis + 1 :]])
        for name, part in zip(node.inputs, np.split(writes[axis], ends[:-1]), strict=True)
        if len(part)
    ]


def _pad(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    fill, writes, borders = _number(editor, node, node.attrs["value"]), offsets_of(shape), []
    for axis, (before, after) in enumerate(node.attrs["widths"]):
        first, inside, last = np.split(writes[axis], [before, shape[axis] - after])
        borders.append([*writes[:axis], np.concatenate([first, last]), *writes[axis + 1 :]])
        writes[axis] = inside
    parts = [(node.inputs[0], writes), *((fill, border) for border in borders)]
    return [_repeated(editor, name, own) for name, own in parts if all(map(len, own))]


def _pixel_shuffle(editor: Editor, node: Node, shape: Shape) -> list[Piece]:
    (*_, height, width), factor = editor.shape(node.inputs[0]), node.attrs["factor"]
    planes = shape[0] * shape[1]
    reads = offsets_of((planes, factor, factor, height, width))
    writes = offsets_of((planes, height, factor, width, factor))
    return [Piece.between(node.inputs[0], reads, [writes[axis] for axis in (0, 2, 4, 1, 3)])]


_OWN = {
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "expand": _expand,
    "concat": _concat,
    "pad": _pad,
    "pixel_shuffle": _pixel_shuffle,
    "move": lambda editor, node, shape: pieces_of(node),
}


def _repeated(editor: Editor, name: str, writes: list[np.ndarray]) -> Piece:
    """A tensor, broadcast over these places."""
    shape = with_rank(editor.shape(name), len(writes))
    axes = zip(writes, shape, strides_of(shape), strict=True)
    reads = [np.arange(len(own)) % side * stride for own, side, stride in axes]
    return Piece.between(name, reads, writes)


def _number(editor: Editor, node: Node, value: Any) -> str:
    return editor.constant(torch.full((), value, dtype=editor.graph.types[node.name].dtype))


def _filled(editor: Editor, node: Node) -> list[Piece]:
    types, given = editor.graph.types, node.attrs.get("fill_value", node.attrs.get("value"))
    if isinstance(given, Ref):
        source = given.name
    else:
        source = _number(editor, node, FILLS[node.op] if given is None else given)
    if types[source].dtype != types[node.name].dtype:
        return []
    return [_repeated(editor, source, offsets_of(editor.shape(node.name)))]


def _probed(editor: Editor, node: Node) -> list[Piece]:
    """Run a call on its elements' numbers, and see where they land. None land if it is no move.

    The numbers travel as the bits of float32s, since a resize of float64s picks other neighbours.
    """
    graph, result = editor.graph, editor.graph.types[node.name]
    data = data_moved_by(graph, node)
    sizes = [graph.types[name].size for name in data]
    if not data or max(sum(sizes), result.size) > _MOST_PROBED:
        return []
    firsts = np.cumsum([_FIRST_NUMBER, *sizes]).tolist()  # below lie the zeros that it writes
    numbers = {
        name: torch.arange(*ends, dtype=torch.int32).view(torch.float32).view(editor.shape(name))
        for name, ends in zip(data, pairwise(firsts), strict=True)
    }
    values = [numbers[name] if name in numbers else graph.constants[name] for name in node.inputs]
    landed = np.atleast_1d(run_checked(node, values).view(torch.int32).numpy())
    return [
        Piece.marked(name or _number(editor, node, 0), landed - first, is_its)
        for name, (first, end) in zip([None, *data], pairwise([0, *firsts]), strict=True)
        if (is_its := (first <= landed) & (landed < end)).any()
    ]
