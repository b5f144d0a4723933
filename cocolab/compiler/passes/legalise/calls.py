"""The table of calls that become cocolab's own operators, and the pass that applies it."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from cocolab.compiler.moves import are_pictures
from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.legalise import conv_transpose, elementwise
from cocolab.compiler.passes.legalise import data_movement as movement
from cocolab.graph import Graph, Node
from cocolab.graph.operators.legalised import is_wrapper

# What each calls its picture, scale, shift and epsilon.
_INSTANCE_NORMS = {
    "aten.instance_norm.default": ("input", "weight", "bias", "eps"),
    "onnx.InstanceNormalization": ("input", "scale", "B", "epsilon"),
}
# What each calls its axes.
_MEANS = {"aten.mean.dim": "dim", "onnx.ReduceMean": "axes"}


class Legaliser(NamedTuple):
    """How some calls of torch and ONNX are written in cocolab's own operators."""

    calls: Collection[str]
    matches: Callable[[Graph, Node], bool]
    # Emits the new nodes and names their result, or gives None. It is called with each item of a
    # call that gives a list.
    rewrite: Callable[[Editor, Node], str | None]
    by_sample: bool = False  # whether a call that matches works on each picture on its own
    after_convolutions: bool = False  # whether it pays only on a value that lies in tiles


def _is_instance_norm(graph: Graph, node: Node) -> bool:
    """Whether it has fixed weights, and no running statistics to use or to keep."""
    weights = [graph.constants.get(name) for name in node.inputs[1:]]
    are_fixed = all(weight is not None and weight.dtype == torch.float32 for weight in weights)
    is_stateless = node.attrs.get("running_mean") is None
    return are_fixed and is_stateless and are_pictures(graph, node.inputs[0])


def _as_instance_norm(editor: Editor, node: Node) -> str:
    x, scale, shift, epsilon = (node.attrs[name] for name in _INSTANCE_NORMS[node.op])
    channels, constants = editor.shape(x.name)[1:2], editor.graph.constants
    affine = [
        editor.constant(constants[ref.name], ref.name) if ref else editor.filled(channels, neutral)
        for ref, neutral in ((scale, 1), (shift, 0))
    ]
    return editor.emit("instance_norm", x.name, *affine, eps=epsilon)


def is_mean_of_planes(graph: Graph, node: Node) -> bool:
    if node.op not in _MEANS or not all(name in graph.constants for name in node.inputs[1:]):
        return False
    axes = sorted(axis % 4 for axis in movement.numbers_of(graph, node, _MEANS[node.op]))
    return are_pictures(graph, node.inputs[0]) and axes == [2, 3] and not node.attrs.get("dtype")


def _as_pool(editor: Editor, node: Node) -> str:
    layer = node.layer or f"{node.label}.pooled"
    pooled = editor.emit("adaptive_avg_pool2d", node.inputs[0], size=(1, 1), layer=layer)
    return editor.emit("reshape", pooled, shape=editor.shape(node.name))


LEGALISERS = [
    Legaliser(_INSTANCE_NORMS, _is_instance_norm, _as_instance_norm, by_sample=True),
    Legaliser(_MEANS, is_mean_of_planes, _as_pool, by_sample=True, after_convolutions=True),
    Legaliser(
        conv_transpose.TRANSPOSED,
        conv_transpose.reads_a_batch,
        conv_transpose.as_convolution,
        by_sample=True,
    ),
    Legaliser(
        movement.SPLITS,
        movement.is_split_of_channels,
        movement.as_slice,
        by_sample=True,
        after_convolutions=True,
    ),
    Legaliser(
        movement.SHUFFLES, movement.is_pixel_shuffle, movement.as_pixel_shuffle, by_sample=True
    ),
    Legaliser(movement.RESAMPLINGS, movement.is_resampling, movement.as_resample, by_sample=True),
    Legaliser(elementwise.FUNCTIONS, elementwise.is_function, elementwise.as_function),
]


def legaliser_of(graph: Graph, node: Node) -> Legaliser | None:
    """Return the first entry of the table that matches the node."""
    return next((e for e in LEGALISERS if node.op in e.calls and e.matches(graph, node)), None)


def legalise_calls(graph: Graph, accepts: Callable[[Graph, Node], object]) -> Graph:
    """Rewrite each call that the table knows, if the back end accepts the first of its new nodes.

    A wrapper needs no kernel, since torch can still run the call inside it.
    """
    editor, after_convolutions = Editor(graph), set[str]()
    for node in editor:
        is_convolution = node.op == "conv2d" or node.op in conv_transpose.TRANSPOSED
        if is_convolution or not after_convolutions.isdisjoint(node.inputs):
            after_convolutions.add(node.name)
        entry = legaliser_of(graph, _call_behind(editor, node))
        if entry is None or (entry.after_convolutions and node.name not in after_convolutions):
            continue
        if not isinstance(graph.types[node.name], list | tuple) and entry.rewrite(editor, node):
            first = editor.emitted[0]
            if is_wrapper(first) or accepts(editor.graph, first):
                editor.replaced_by_emitted()
    return editor.finished()


def _call_behind(editor: Editor, node: Node) -> Node:
    """Return the call whose list the node takes an item of, or else the node itself."""
    return editor.makers.get(node.inputs[0], node) if node.op == "operator.getitem" else node
