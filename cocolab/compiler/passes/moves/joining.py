"""The pass that leaves one `move` for each chain, and none for a chain that undoes itself."""

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.moves.chains import Chains
from cocolab.graph import Graph


def join_moves(graph: Graph, *, keeps_strides: bool = False) -> Graph:
    """With `keeps_strides` even a chain that undoes itself stays, as it may reorder memory."""
    if any("strided" in node.op for node in graph.nodes):
        return graph  # it reads torch's memory as that lies
    editor, renamed = Editor(graph), dict[str, str]()
    chains = Chains(editor)
    for node in editor:
        if not chains.follow(node):
            continue
        pieces = chains.pieces(node.name)
        source = pieces[0].source
        is_idle = all((piece.source, piece.shift) == (source, 0) for piece in pieces)
        if is_idle and not keeps_strides and editor.shape(source) == editor.shape(node.name):
            editor.renamed(renamed.setdefault(node.name, renamed.get(source, source)))
        else:
            editor.replaced(chains.joined(node.name))
    return editor.finished()
