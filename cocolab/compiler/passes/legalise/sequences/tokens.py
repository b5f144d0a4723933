"""Takes a sequence of tokens for a picture, `[1, feature, sample, time]`.

Its tokens then lie across the lanes. A linear layer is a 1x1 convolution, with all of that one's
kernels and fusions, and the sums of LayerNorm and softmax go down a lane and never across.
"""

import math

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise.elementwise import is_arithmetic
from cocolab.compiler.passes.legalise.sequences.attention import Attentions
from cocolab.compiler.passes.legalise.sequences.norms import norm_of
from cocolab.compiler.passes.legalise.sequences.views import AS_A_PICTURE, Axes, Views
from cocolab.graph import Graph, Node
from cocolab.graph.node import is_static

# With fewer tokens too many lanes are idle, and the kernel with filters across them is quicker.
FEWEST_TOKENS = 5
_ROWS_WORTH_A_COPY = 24  # for a dense layer on a plain matrix
_GLANCE = 16  # filters, which show whether a layer is dense
_FEWEST_PIXELS = 16  # for a norm to work on each picture of a batch as it lies
_LONG_ROW = 1024  # features, past which a norm of few tokens is quicker as reductions
_POINTWISE = {"stride": (1, 1), "padding": (0, 0, 0, 0), "dilation": (1, 1), "groups": 1}


def tokens_as_pictures(graph: Graph) -> Graph:
    return _Pass(graph).run()


class _Pass:
    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self.views = Views(self.editor)
        self.attentions = Attentions(self.editor, self.views)

    def run(self) -> Graph:
        rewrites = self.linear, self.norm, self.attentions.rewrite, self.arithmetic
        for node in self.editor:
            is_known = is_static(self.editor.graph.types[node.name])
            if is_known and not any(rewrite(node) for rewrite in rewrites):
                self.views.follow(node)
        return self.editor.finished()

    def linear(self, node: Node) -> bool:
        editor = self.editor
        if node.op != "linear" or not editor.are_weights(*node.inputs[1:]):
            return False
        x, weight, *bias = node.inputs
        shape = editor.shape(x)
        is_sequence = len(shape) > 2 or x in self.views
        rows, values = math.prod(shape[:-1]), editor.graph.constants[weight]
        if rows < FEWEST_TOKENS:
            return False
        if not is_sequence and rows < _ROWS_WORTH_A_COPY and values[:_GLANCE].all():
            return False
        axes, filters = Axes.ending_in(1, len(shape)), editor.shape(weight)
        lying = self.views.lying(x, axes)  # the order of its tokens is all one to it
        operands = self.views.picture(x, axes, lying), editor.reshaped(weight, *filters, 1, 1)
        picture = editor.add("conv2d", *operands, *bias, **_POINTWISE, spelled="linear")
        self.views.define(node.name, picture, axes, lying)
        return True

    def norm(self, node: Node) -> bool:
        editor = self.editor
        if (norm := norm_of(editor, node)) is None:
            return False
        tokens, features = map(math.prod, norm.axes.sides(editor.shape(norm.x)))
        if tokens < FEWEST_TOKENS and ("softmax" in norm.kind or features > _LONG_ROW):
            return False  # as at the end of a classifier: the lanes are better spent on its classes
        affine = [
            editor.reshaped(name, features) if name else editor.filled((features,), neutral)
            for name, neutral in zip(norm.affine, (1, 0), strict=False)
        ]
        attrs = {"kind": norm.kind, "eps": norm.eps, "spelled": norm.kind}
        if norm.axes == AS_A_PICTURE and tokens >= _FEWEST_PIXELS * editor.shape(norm.x)[0]:
            editor.replaced(Node(node.name, "normalise", (norm.x, *affine), attrs, node.label))
            self.views.follow(editor.successor)
            return True  # as at the end of a network that segments, or in SAM
        lying = self.views.lying(norm.x, norm.axes)
        source = self.views.picture(norm.x, norm.axes, lying)
        picture = editor.add("normalise", source, *affine, **attrs)
        self.views.define(node.name, picture, norm.axes, lying)
        return True

    def arithmetic(self, node: Node) -> bool:
        """Work in the picture of the latest operand, whose layer may then take the work over."""
        editor, views = self.editor, self.views
        if not any(name in views for name in node.inputs) or not is_arithmetic(editor.graph, node):
            return False
        shape = editor.shape(node.name)
        for name in views.latest_first(x for x in node.inputs if editor.shape(x) == shape):
            axes = views.axes_of(name)
            if lying := views.lying(name, axes):
                features = math.prod(axes.sides(shape)[1])
                if shape == (1, features, *lying.size) and {*axes.tokens} <= {2, 3}:
                    return False  # it is that picture already
                operands = [views.broadcast(x, shape, axes, lying) for x in node.inputs]
                picture = editor.again(operands, (1, features, *lying.size))
                views.define(node.name, picture, axes, lying)
                return True
        return False
