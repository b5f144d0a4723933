"""Computes only the tokens that are read, as where a classifier takes the class token alone.

A crop of the times moves back through every layer that works token by token. So a transformer's
last block needs all its keys and values, but only a few queries, and its MLP only on those.
"""

from collections import defaultdict

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise.elementwise import is_arithmetic
from cocolab.compiler.passes.legalise.sequences.views import cropped, times_kept_by
from cocolab.graph import Graph, Node


def without_unread_tokens(graph: Graph) -> Graph:
    editor = Editor(graph)
    narrowed = _narrowed(editor)
    parts: dict[tuple[str, range], str] = {}
    for node in editor:
        if times := narrowed.get(node.name):
            operands = list(node.inputs)
            for n in _read_by_token(editor, node):
                key = operands[n], times
                operands[n] = parts[key] = parts.get(key) or cropped(editor, *key)
            if node.op == "attention":  # its queries may be the very value that its keys are
                part = editor.emit(node.op, *operands, **node.attrs)
            else:
                part = editor.again(operands, (*editor.shape(node.name)[:3], len(times)))
            parts[node.name, times] = part
        elif (times := times_kept_by(node)) and node.inputs[0] in narrowed:
            editor.renamed(parts[node.inputs[0], times])
    return editor.finished() if narrowed else graph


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
            wanted[name].add(times if n in by_token else times_kept_by(node))
    return narrowed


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
