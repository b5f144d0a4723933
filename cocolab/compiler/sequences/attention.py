"""Finds attention, as one call or written out, and says it on pictures of tokens."""

import math
from typing import NamedTuple

import torch

from cocolab.compiler.sequences.editor import Editor, named
from cocolab.compiler.sequences.norms import norm_of
from cocolab.compiler.sequences.views import Axes, Views
from cocolab.graph import Node
from cocolab.graph.operators.base import with_rank

ATTENTION_CALL = "aten.scaled_dot_product_attention.default"


class Attention(NamedTuple):
    """Its tensors are `[sample, head, time, feature]`, or the same without heads."""

    operands: tuple[str, ...]  # queries, keys and values
    mask: str | None
    scale: float
    keys_are_turned: bool = False  # their last two axes are the other way round
    causal: bool = False
    forgiving: bool = False


class Attentions:
    def __init__(self, editor: Editor, views: Views) -> None:
        self._editor, self._views = editor, views
        self._masks: dict[object, str] = {}  # every layer has the same

    def rewrite(self, node: Node) -> bool:
        editor = self._editor
        found = _called(editor, node) if node.op == ATTENTION_CALL else _written_out(editor, node)
        if found is None or not editor.are_floats(node.name, *found.operands):
            return False
        rank = len(editor.shape(node.name))
        if rank not in (3, 4) or any(len(editor.shape(name)) != rank for name in found.operands):
            return False
        usual, turned = (
            Axes((0, time), (1, feature)[4 - rank :])
            for time, feature in ((rank - 2, rank - 1), (rank - 1, rank - 2))
        )
        axes = [usual, turned if found.keys_are_turned else usual, usual]
        sides = [own.sides(editor.shape(x)) for x, own in zip(found.operands, axes, strict=True)]
        (size, *key_sizes), heads = [s[0] for s in sides], [math.prod(s[1][:-1]) for s in sides]
        if heads[1] != heads[2] or heads[0] % heads[1] or {s[0] for s in key_sizes} != {size[0]}:
            return False  # some of them broadcast
        scores = (size[0], heads[0], size[1], key_sizes[0][1])
        if (mask := self._mask(found, rank, scores)) is None:
            return False
        pictures = map(self._views.picture, found.operands, axes, (size, *key_sizes))
        picture = editor.add(
            "attention",
            *pictures,
            *mask,
            heads=tuple(heads[:2]),
            scale=found.scale,
            forgiving=found.forgiving,
            flops=2 * math.prod(scores) * (sides[0][1][-1] + sides[2][1][-1]),
        )
        self._views.define(node.name, picture, usual)
        return True

    def _mask(self, found: Attention, rank: int, scores: tuple[int, ...]) -> list[str] | None:
        """A picture of what to add to the scores, or no picture. None if it cannot be made."""
        editor, key = self._editor, (found.mask, found.causal, rank, scores)
        if found.mask is None and not found.causal:
            return []
        if key not in self._masks:
            mask = found.mask or editor.constant(torch.ones(scores[2:], dtype=torch.bool).tril())
            kind = editor.graph.types[mask]
            if kind is None or not kind.is_static or (found.mask and found.causal):
                return None
            if kind.dtype == torch.bool:
                mask = editor.add("where", mask, editor.filled((), 0), editor.filled((), -math.inf))
            shape = with_rank(kind.shape, rank)
            shape = shape if rank == 4 else (shape[0], 1, *shape[1:])
            if not editor.are_floats(mask) or torch.broadcast_shapes(shape, scores) != scores:
                return None
            mask = editor.reshaped(mask, *shape)
            if shape[2:] != scores[2:]:
                mask = editor.add("expand", mask, shape=shape[:2] + scores[2:])
            size = shape[0], scores[2]
            self._masks[key] = self._views.picture(mask, Axes((0, 2), (1, 3)), size)
        return [self._masks[key]]


def _called(editor: Editor, node: Node) -> Attention | None:
    attrs = node.attrs
    queries, keys, values = (attrs[name].name for name in ("query", "key", "value"))
    if attrs["dropout_p"] or not editor.are_floats(queries):
        return None
    scale = editor.shape(queries)[-1] ** -0.5 if attrs["scale"] is None else attrs["scale"]
    mask, causal = named(attrs["attn_mask"]), attrs["is_causal"]
    return Attention((queries, keys, values), mask, scale, causal=causal, forgiving=True)


def _written_out(editor: Editor, node: Node) -> Attention | None:
    """`softmax(queries @ keys * scale + mask) @ values`, with or without the scale and the mask."""
    if node.op != "matmul" or any(node.attrs["flipped"]) or node.inputs[0] not in editor.makers:
        return None
    norm = norm_of(editor, editor.makers[node.inputs[0]])
    if (
        norm is None
        or norm.kind != "softmax"
        or norm.axes != Axes.ending_in(1, len(norm.axes.order))
    ):
        return None
    last, candidates = editor.makers.get(norm.x), [(norm.x, None)]
    if last is not None and last.op == "add":
        candidates = [last.inputs, last.inputs[::-1]]  # type: ignore[list-item]
    for scores, mask in candidates:
        product, scale = _unscaled(editor, scores)
        if product is None or product.op != "matmul" or product.attrs["flipped"][0]:
            continue
        if editor.graph.types[product.name] == editor.graph.types[norm.x]:
            turned = not product.attrs["flipped"][1]
            return Attention((*product.inputs, node.inputs[1]), mask, scale, turned)
    return None


def _unscaled(editor: Editor, name: str) -> tuple[Node | None, float]:
    """The node that makes the value, but for a factor."""
    node = editor.makers.get(name)
    if node is not None and node.op in ("mul", "div"):
        for x, number in [node.inputs, node.inputs[::-1]][: 2 if node.op == "mul" else 1]:
            if editor.are_weights(number) and editor.graph.types[number].size == 1:
                factor = editor.graph.constants[number]
                return editor.makers.get(x), float(factor if node.op == "mul" else 1 / factor)
    return node, 1.0
