"""Opens a gated linear unit into its halves, which can then stay where they lie."""

from cocolab.compiler.passes.editor import Editor
from cocolab.graph import Graph
from cocolab.graph.operators.movement import WHOLE

_GLU = "aten.glu.default"


def without_gated_units(graph: Graph) -> Graph:
    """Write each `glu` as one half times the sigmoid of the other."""
    if not any(node.op == _GLU for node in graph.nodes):
        return graph
    editor = Editor(graph)
    for node in editor:
        if node.op == _GLU and editor.are_floats(node.name):
            shape = editor.shape(node.name)
            axis = node.attrs.get("dim", -1) % len(shape)
            before, side, after = [WHOLE] * axis, shape[axis], [WHOLE] * (len(shape) - axis - 1)
            values, gates = (
                editor.emit("slice", *node.inputs, index=(*before, (n, n + side, 1), *after))
                for n in (0, side)
            )
            editor.emit("mul", values, editor.emit("sigmoid", gates))
            editor.replaced_by_emitted()
    return editor.finished()
