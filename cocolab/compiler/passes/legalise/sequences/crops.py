"""Computes only the tokens that are read, as where a classifier takes the class token alone.

A crop of the times moves back through every layer that works token by token. So a transformer's
last block needs all its keys and values, but only a few queries, and its MLP only on those.
"""

import math
from collections import defaultdict

import numpy as np

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise.elementwise import is_arithmetic
from cocolab.compiler.passes.moves import join_moves
from cocolab.compiler.passes.moves.recognising import pieces_of
from cocolab.graph import Graph, Node
from cocolab.graph.pieces import READ

_MOST_KEPT = 1 / 4  # of the times; more are quicker to compute than to move to other lanes


def without_unread_tokens(graph: Graph) -> Graph:
    editor = Editor(graph)
    narrowed = _narrowed(editor)
    for node in editor:
        if times := narrowed.get(node.name):
            operands, (*sides, length) = list(node.inputs), editor.shape(node.name)
            for n in _read_by_token(editor, node):
                operands[n] = editor.sliced(operands[n], {3: times})
            if node.op == "attention":  # its queries may be the very value that its keys are
                part = editor.emit(node.op, *operands, **node.attrs)
            else:
                part = editor.again(operands, (*sides, len(times)))
            # Its readers crop this padding off again, so it is never made.
            widths = (0, 0), (0, 0), (0, 0), (times.start, length - times.stop)
            editor.redefined(editor.emit("pad", part, widths=widths, value=0.0))
    return join_moves(editor.finished()) if narrowed else graph


def _narrowed(editor: Editor) -> dict[str, range]:
    """Find the nodes that work token by token, and whose readers all want the same few times."""
    wanted: dict[str, set[range | None]] = defaultdict(set)  # None is all
    wanted.update({name: {None} for name in editor.graph.output_names})
    narrowed = {}
    for node in reversed(editor.graph.nodes):
        times, *others = wanted[node.name] or [None]
        by_token = _read_by_token(editor, node) if times and not others else []
        if times and by_token:
            narrowed[node.name] = times
        for n, name in enumerate(node.inputs):
            wanted[name].add(times if n in by_token else _times_moved(editor, node, name))
    return narrowed


def _times_moved(editor: Editor, node: Node, name: str) -> range | None:
    """Return the times of a picture that a move reads, if they are few."""
    if node.op != "move" or len(shape := editor.shape(name)) != 4:
        return None
    lines, length = math.prod(shape[:3]), shape[3]
    offsets = np.zeros(lines, np.int64), np.arange(length)
    own = (piece for piece in pieces_of(node) if piece.source == name)
    spans = [piece.renumbered(READ, (lines, length), offsets).span(READ) for piece in own]
    times = range(min(x.start for x in spans), max(x.stop for x in spans)) if spans else None
    return times if times and len(times) <= _MOST_KEPT * length else None


def _read_by_token(editor: Editor, node: Node) -> list[int]:
    """List the positions of the inputs from which each time of a picture reads only that time."""
    if node.op == "attention":
        return [0, 3][: len(node.inputs) - 2]  # the queries and the mask
    if node.op == "normalise" or (node.op == "conv2d" and node.attrs.get("spelled") == "linear"):
        return [0]
    if not (editor.are_floats(node.name, *node.inputs) and is_arithmetic(editor.graph, node)):
        return []
    shapes = list(map(editor.shape, node.inputs))
    are_pictures = all(len(shape) == 4 for shape in shapes)
    return [n for n, shape in enumerate(shapes) if are_pictures and shape[3] > 1]
