"""Takes a sequence of tokens for a picture, `[1, feature, sample, time]`.

Its tokens then lie across the lanes. A linear layer is a 1x1 convolution, with all of that one's
kernels and fusions, and the sums of LayerNorm and softmax go down a lane and never across.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise.data_movement import SPLITS
from cocolab.compiler.passes.legalise.elementwise import is_arithmetic
from cocolab.compiler.passes.legalise.sequences.attention import ATTENTION_CALL, Attentions
from cocolab.compiler.passes.legalise.sequences.norms import norm_of
from cocolab.compiler.passes.legalise.sequences.views import AS_A_PICTURE, Axes, Views
from cocolab.graph import Graph, Node
from cocolab.graph.node import is_static
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.movement import WHOLE, as_python_index
from cocolab.graph.operators.sequences import SEQUENCES

# With fewer tokens too many lanes are idle, and the kernel with filters across them is quicker.
FEWEST_TOKENS = 5
_ROWS_WORTH_A_COPY = 24  # for a dense layer on a plain matrix
_GLANCE = 16  # filters, which show whether a layer is dense
_FEWEST_PIXELS = 16  # for a softmax to work on each picture of a batch as it lies
_UNBIND = "aten.unbind.int"
_MOST_ROWS = 2**24  # of an embedding, whose numbers pass through float32
_POINTWISE = {"stride": (1, 1), "padding": (0, 0, 0, 0), "dilation": (1, 1), "groups": 1}


def tokens_as_pictures(graph: Graph) -> Graph:
    return _Pass(graph).run()


class _Pass:
    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self.views = Views(self.editor)
        self.attentions = Attentions(self.editor, self.views)
        self.in_plan: set[str] = set()  # plain values that come of a sequence's layers
        if any(node.op == ATTENTION_CALL for node in graph.nodes):  # torch's begins with moves
            self.in_plan.update(source.name for source in graph.inputs)
            self.in_plan.update(filter(self.are_patches, self.editor.makers))

    def run(self) -> Graph:
        layers = self.linear, self.norm, self.attentions.rewrite, self.embedding
        rewrites = *layers, self.arithmetic, self.mean_over_time
        for node in self.editor:
            if is_static(self.editor.graph.types[node.name]):
                if node.op in SEQUENCES or any(rewrite(node) for rewrite in rewrites):
                    self.in_plan.add(node.name)
                else:
                    self.follow(self.as_a_slice(node) or node)
        return self.editor.finished()

    def are_patches(self, name: str) -> bool:
        """Whether a value is a convolution's pixels in a row, as a vision transformer begins."""
        editor, row = self.editor, self.editor.made_by(name, "reshape")
        if row is None or not editor.made_by(row.inputs[0], "conv2d"):
            return False
        return editor.are_floats(name) and len(editor.shape(name)) == 3

    def linear(self, node: Node) -> bool:
        editor = self.editor
        if node.op != "linear" or not editor.are_weights(*node.inputs[1:]):
            return False
        x, weight, *bias = node.inputs
        shape = editor.shape(x)
        is_sequence = len(shape) > 2 or x in self.views or x in self.in_plan
        rows, values = math.prod(shape[:-1]), editor.graph.constants[weight]
        if rows < FEWEST_TOKENS:
            return False
        if not is_sequence and rows < _ROWS_WORTH_A_COPY and values[:_GLANCE].all():
            return False
        axes, filters = Axes.ending_in(1, len(shape)), editor.shape(weight)
        swapped = self.views.is_swapped(x, axes)  # the order of its tokens is all one to it
        source = self.views.as_it_lies(x, axes) if swapped else self.views.picture(x, axes)
        operands = source, editor.reshaped(weight, *filters, 1, 1), *bias
        picture = editor.add("conv2d", *operands, **_POINTWISE, spelled="linear")
        self.views.define(node.name, picture, axes, swapped=swapped)
        return True

    def norm(self, node: Node) -> bool:
        editor = self.editor
        if (norm := norm_of(editor, node)) is None:
            return False
        tokens, features = map(math.prod, norm.axes.sides(editor.shape(norm.x)))
        if "softmax" in norm.kind and tokens < FEWEST_TOKENS and norm.x not in self.in_plan:
            return False  # as at the end of a classifier, where torch is quicker
        affine = [
            editor.reshaped(name, features) if name else editor.filled((features,), neutral)
            for name, neutral in zip(norm.affine, (1, 0), strict=False)
        ]
        attrs = {"kind": norm.kind, "eps": norm.eps, "spelled": norm.kind}
        if norm.axes == AS_A_PICTURE and tokens >= _FEWEST_PIXELS * editor.shape(norm.x)[0]:
            editor.replaced(Node(node.name, "normalise", (norm.x,), attrs, node.label))
            return True  # as at the end of a network that segments
        picture = editor.add("normalise", self.views.picture(norm.x, norm.axes), *affine, **attrs)
        self.views.define(node.name, picture, norm.axes)
        return True

    def arithmetic(self, node: Node) -> bool:
        editor, views = self.editor, self.views
        if not any(name in views for name in node.inputs) or not is_arithmetic(editor.graph, node):
            return False
        shape = editor.shape(node.name)
        axes = Axes.ending_in(min(1, len(shape)), len(shape))
        whole = [name for name in node.inputs if editor.shape(name) == shape]
        sizes = list(filter(None, (views.size_of(name, axes) for name in whole)))
        swapped = (views.size_of(name, axes, swapped=True) for name in whole)
        sizes += [(cols, rows) for rows, cols in filter(None, swapped)]
        if not sizes or not shape:
            return False
        size, operands = sizes[0], []
        for name in node.inputs:
            *tokens, features = with_rank(editor.shape(name), len(shape))
            if name in whole:
                operands.append(views.picture(name, axes, size))
            elif math.prod(tokens) == 1:
                operands.append(editor.reshaped(name, 1, features, 1, 1))
            elif (*tokens, features) == (*shape[:-1], 1):
                operands.append(editor.reshaped(name, 1, 1, *size))
            elif name in editor.graph.constants:
                operands.append(views.picture(editor.add("expand", name, shape=shape), axes, size))
            else:
                return False
        views.define(node.name, editor.again(operands, (1, shape[-1], *size)), axes)
        return True

    def embedding(self, node: Node) -> bool:
        editor = self.editor
        if node.op != "aten.embedding.default":
            return False
        numbers, table = node.attrs["indices"].name, node.attrs["weight"].name
        if not editor.are_weights(table) or not editor.are_floats(node.name):
            return False
        if editor.shape(table)[0] > _MOST_ROWS:
            return False
        editor.replaced(Node(node.name, "embedding", (numbers, table), {}, node.label))
        return True

    def mean_over_time(self, node: Node) -> bool:
        editor, attrs = self.editor, node.attrs
        if node.op != "aten.mean.dim" or node.inputs[0] not in self.in_plan:
            return False
        x, axes = node.inputs[0], [axis % 3 for axis in attrs["dim"] or ()]
        if axes != [1] or not editor.are_floats(node.name, x) or len(editor.shape(x)) != 3:
            return False
        samples, length, features = editor.shape(x)
        planes = editor.reshaped(x, samples, 1, length, features)
        editor.redefined(editor.add("adaptive_avg_pool2d", planes, size=(1, features)))
        return True

    def follow(self, node: Node) -> None:
        """Keep a move of what is in the plan in the plan, and make a move of a view a view."""
        editor, attrs = self.editor, node.attrs
        if self.in_plan.isdisjoint(node.inputs) or not editor.are_floats(node.name, *node.inputs):
            return
        moves = {
            "reshape": lambda numbers: numbers.reshape(attrs["shape"]),
            "transpose": lambda numbers: numbers.transpose(attrs["order"]),
            "slice": lambda numbers: np.asarray(numbers[as_python_index(attrs["index"])]),
        }
        if node.op in moves and node.inputs[0] in self.views:
            self.views.follow(node.name, node.inputs[0], moves[node.op])
            if self.views.leave(node.name):
                return
            if node.op == "slice" and self.views.crop(node.name):
                self.in_plan.add(node.name)
                return
        if node.op == "transpose":
            editor.redefined(editor.transposed(node.inputs[0], *attrs["order"]))
        elif node.op in ("slice", "concat"):
            editor.replaced(replace(node, op="copy", attrs={**attrs, "move": node.op}))
        if node.op in (*moves, "concat", "linear") or is_arithmetic(editor.graph, node):
            self.in_plan.add(node.name)

    def as_a_slice(self, item: Node) -> Node | None:
        """Write an item of a split as a slice."""
        types = self.editor.graph.types
        split = self.editor.makers.get(item.inputs[0]) if item.op == "operator.getitem" else None
        if split is None or split.op not in (*SPLITS, _UNBIND) or not is_static(types[split.name]):
            return None
        source, number = split.attrs.get("self") or split.attrs["input"], item.attrs["args"][1]
        index: list[Any] = [WHOLE] * len(types[source.name].shape)
        if split.op == _UNBIND:
            index[split.attrs["dim"]] = number
        else:
            axis = split.attrs[SPLITS[split.op]]
            start = sum(part.shape[axis] for part in types[split.name][:number])
            index[axis] = start, start + types[item.name].shape[axis], 1
        return Node(item.name, "slice", (source.name,), {"index": tuple(index)}, split.label)
