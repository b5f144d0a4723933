"""Finds attention, as one call or written out, and writes it on pictures of tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from cocolab.compiler.passes.editor import Editor, named
from cocolab.compiler.passes.legalise.sequences.norms import norm_of
from cocolab.compiler.passes.legalise.sequences.views import Axes, Lying, Views
from cocolab.graph import Node
from cocolab.graph.operators.base import with_rank

_CALL = "aten.scaled_dot_product_attention.default"


class Attention(NamedTuple):
    """Its tensors are `[sample, head, time, feature]`, or the same without heads."""

    operands: tuple[str, ...]  # queries, keys and values
    mask: str | None
    scale: float
    keys_are_turned: bool = False  # their last two axes are the other way round
    causal: bool = False
    forgiving: bool = False
    fills: bool = False  # where the mask is not zero it takes the score's place, even a NaN's
    clears_nan: bool = False


class Sides(NamedTuple):
    samples: int
    length: int
    heads: int
    features: int


# By the rank of the tensors.
_USUAL = {3: Axes((0, 1), (2,)), 4: Axes((0, 2), (1, 3))}
_TURNED = {3: Axes((0, 2), (1,)), 4: Axes((0, 3), (1, 2))}


class Attentions:
    def __init__(self, editor: Editor, views: Views) -> None:
        self._editor, self._views = editor, views
        self._masks: dict[object, str] = {}  # every layer has the same

    def rewrite(self, node: Node) -> bool:
        editor = self._editor
        found = _called(editor, node) if node.op == _CALL else _written_out(editor, node)
        if found is None or not editor.are_floats(node.name, *found.operands):
            return False
        rank = len(editor.shape(node.name))
        if rank not in (3, 4) or any(len(editor.shape(name)) != rank for name in found.operands):
            return False
        operands, factors = zip(*(_unscaled(editor, x) for x in found.operands[:2]), strict=True)
        operands += found.operands[2:]
        operands = operands if found.keys_are_turned else self._sharing(*operands)
        usual, turned = _USUAL[rank], _TURNED[rank]
        axes = [usual, turned if found.keys_are_turned else usual, usual]
        queries, keys, values = sides = list(map(self._sides, operands, axes))
        same_samples = queries.samples == keys.samples == values.samples
        if not same_samples or keys.heads != values.heads or queries.heads % keys.heads:
            return False  # some of them broadcast
        scores = queries.samples, queries.heads, queries.length, keys.length
        if (mask := self._mask(found, rank, scores)) is None:
            return False
        pictures = map(self._views.picture, operands, axes, (Lying(own[:2]) for own in sides))
        picture = editor.add(
            "attention",
            *pictures,
            *mask,
            heads=(queries.heads, keys.heads),
            scale=found.scale * math.prod(factors),
            forgiving=found.forgiving,
            fills=found.fills,
            clears_nan=found.clears_nan,
        )
        self._views.define(node.name, picture, usual)
        return True

    def _sides(self, name: str, axes: Axes) -> Sides:
        (samples, length), (*heads, features) = axes.sides(self._editor.shape(name))
        return Sides(samples, length, math.prod(heads), features)

    def _sharing(self, queries: str, keys: str, values: str) -> tuple[str, ...]:
        """Undo Llama's repeat of each head of keys and values, as the kernel can share one."""
        fewer = self._unrepeated(keys), self._unrepeated(values)
        if len({self._editor.shape(name)[1] for name in fewer}) > 1:
            return queries, keys, values
        return queries, *fewer

    def _unrepeated(self, name: str) -> str:
        editor = self._editor
        merged = editor.made_by(name, "reshape")
        if merged is None or (repeated := editor.made_by(merged.inputs[0], "expand")) is None:
            return name
        (source,), shape = repeated.inputs, editor.shape(name)
        if len(shape) != 4 or len(editor.shape(source)) != 5:
            return name
        samples, heads, _, *rest = editor.shape(repeated.name)
        fewer = samples, heads, *rest
        merges_heads = shape[:1] + shape[2:] == (samples, *rest)
        if not merges_heads or editor.shape(source) != (samples, heads, 1, *rest):
            return name
        return editor.reshaped(source, *fewer)

    def _mask(self, found: Attention, rank: int, scores: tuple[int, ...]) -> list[str] | None:
        """Make a picture of what to add to the scores, if anything. None if it cannot be made."""
        editor, key = self._editor, (found.mask, found.causal, rank, scores)
        if not found.causal and (found.mask is None or _changes_nothing(editor, found.mask)):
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
            self._masks[key] = self._views.picture(mask, _USUAL[4], Lying(size))
        return [self._masks[key]]


def _changes_nothing(editor: Editor, mask: str) -> bool:
    """Whether a mask is known to hide no key, as the one that Hugging Face gives a ViT."""
    repeated = editor.made_by(mask, "expand")
    values = editor.graph.constants.get(repeated.inputs[0] if repeated else mask)
    return values is not None and values.dtype == torch.bool and bool(values.all())


def _called(editor: Editor, node: Node) -> Attention | None:
    attrs = node.attrs
    queries, keys, values = (attrs[name].name for name in ("query", "key", "value"))
    if attrs["dropout_p"] or not editor.are_floats(queries):
        return None
    scale = editor.shape(queries)[-1] ** -0.5 if attrs["scale"] is None else attrs["scale"]
    mask, causal = named(attrs["attn_mask"]), attrs["is_causal"]
    return Attention(
        (queries, keys, values), mask, scale, causal=causal, forgiving=True, fills=causal
    )


def _written_out(editor: Editor, node: Node) -> Attention | None:
    """Match `softmax(queries @ keys * scale + mask) @ values`. Scale and mask are optional."""
    if node.op != "matmul" or any(node.attrs["flipped"]):
        return None
    weights = _with_its_nan(editor, node.inputs[0])
    norm = norm_of(editor, editor.makers[weights]) if weights in editor.makers else None
    if (
        norm is None
        or norm.kind != "softmax"
        or norm.axes != Axes.ending_in(1, len(norm.axes.order))
    ):
        return None
    for scores, mask, fills in _unmasked(editor, norm.x):
        unscaled, scale = _unscaled(editor, scores)
        if (product := editor.made_by(unscaled, "matmul")) is None or product.attrs["flipped"][0]:
            continue
        if editor.graph.types[product.name] == editor.graph.types[norm.x]:
            turned = not product.attrs["flipped"][1]
            masking = {"fills": fills, "clears_nan": weights != node.inputs[0]}
            return Attention((*product.inputs, node.inputs[1]), mask, scale, turned, **masking)
    return None


def _with_its_nan(editor: Editor, name: str) -> str:
    """Undo `where(isnan(x), 0, x)`, with which an ONNX file forgives a query that sees no key."""
    if (choice := editor.made_by(name, "where")) is None:
        return name
    condition, zero, x = choice.inputs
    test = editor.made_by(condition, "onnx.IsNaN", "aten.isnan.default")
    is_of_x = test is not None and test.inputs == (x,) and editor.shape(x) == editor.shape(name)
    return x if is_of_x and editor.number(zero) == 0 else name


def _unmasked(editor: Editor, name: str) -> Sequence[tuple[str, str | None, bool]]:
    """List the ways to read a value as scores, a mask, and whether that fills or is added."""
    if total := editor.made_by(name, "add"):
        first, second = total.inputs
        return [(first, second, False), (second, first, False)]
    fill = editor.made_by(name, "aten.masked_fill.Scalar")
    if fill and isinstance(value := fill.attrs["value"], float) and value < 0:
        numbers = editor.filled((), value), editor.filled((), 0)
        mask = editor.add("where", fill.attrs["mask"].name, *numbers)
        return [(fill.attrs["self"].name, mask, True)]
    return [(name, None, False)]


def _unscaled(editor: Editor, name: str) -> tuple[str, float]:
    """Split a value into another of its shape, and a factor."""
    if product := editor.made_by(name, "mul"):
        for x, other in (product.inputs, product.inputs[::-1]):
            if (factor := editor.number(other)) and editor.shape(x) == editor.shape(name):
                return x, factor
    if quotient := editor.made_by(name, "div"):
        x, other = quotient.inputs
        if (divisor := editor.number(other)) and editor.shape(x) == editor.shape(name):
            return x, 1 / divisor
    return name, 1.0
