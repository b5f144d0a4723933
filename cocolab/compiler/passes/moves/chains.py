"""Follows elements back through any number of moves, to the tensors that hold them."""

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.moves.recognising import as_a_move
from cocolab.graph import Node
from cocolab.graph.node import Body
from cocolab.graph.pieces import Piece

# A tensor of more pieces, or at the end of more moves, is made, and a new chain starts from it.
_MOST_PIECES, _LONGEST_CHAIN = 32, 64


class Chains:
    """The moves that it has been shown, each as pieces of tensors that no move made."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._pieces: dict[str, list[Piece]] = {}
        self._nodes: dict[str, dict[str, Node]] = {}  # that lead to each value, in order

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def pieces(self, name: str) -> list[Piece]:
        return self._pieces[name]

    def follow(self, node: Node) -> bool:
        """Take note of the node if it is a move, and say whether it is."""
        if (found := as_a_move(self._editor, node)) is None:
            return False
        node, pieces = found
        earlier = [name for name in node.inputs if self._goes_on(name)]
        self._nodes[node.name] = {n: x for name in earlier for n, x in self._nodes[name].items()}
        self._nodes[node.name][node.name] = node
        if node.op == "reshape" and earlier:  # elements keep their numbers
            self._pieces[node.name] = self._pieces[node.inputs[0]]
        else:
            self._pieces[node.name] = [each for piece in pieces for each in self._traced(piece)]
        return True

    def joined(self, name: str) -> Node:
        """One node for the chain that ends in a value. Its body is what torch would run."""
        nodes, pieces = self._nodes[name], self._pieces[name]
        read = [*(x for node in nodes.values() for x in node.inputs), *(p.source for p in pieces)]
        inputs, last = tuple(x for x in dict.fromkeys(read) if x not in nodes), nodes[name]
        body = Body(inputs, tuple(nodes.values()), (name,))
        kind = self._editor.graph.types[name]
        attrs = {"body": body, "pieces": tuple(pieces), "shape": kind.shape, "dtype": kind.dtype}
        spelled = last.attrs.get("spelled", last.op) if len(nodes) == 1 else "move"
        return Node(name, "move", inputs, {**attrs, "spelled": spelled}, last.label)

    def _goes_on(self, name: str) -> bool:
        return (
            name in self._pieces
            and len(self._pieces[name]) <= _MOST_PIECES
            and len(self._nodes[name]) < _LONGEST_CHAIN
        )

    def _traced(self, piece: Piece) -> list[Piece]:
        if not self._goes_on(piece.source):
            return [piece]
        shape = self._editor.shape(piece.source)
        met = (earlier.then(piece, shape) for earlier in self._pieces[piece.source])
        return [each for each in met if each is not None]
