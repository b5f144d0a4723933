"""Sees tensors as pictures of tokens, and pictures as tensors again.

A transformer reshapes, transposes and splits at every turn, to bring its heads to the front. Each
layer here adds more such moves: into its picture, and back. `join_moves` then finds that most of
them cancel, provided that neighbouring layers chose the same picture. So that is all that this
file has to get right, and a poor choice costs a copy but changes no answer.
"""

import math
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from cocolab.compiler.passes.editor import Editor
from cocolab.compiler.passes.moves.chains import Chains
from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import with_rank
from cocolab.graph.pieces import READ, WRITE, Piece, offsets_of
from cocolab.graph.windows import Pair

_CONVOLUTIONS = ("conv2d", "winograd2d")


class Axes(NamedTuple):
    """Which of a tensor's axes count the tokens of a picture, and which its features."""

    tokens: tuple[int, ...]
    features: tuple[int, ...]

    @classmethod
    def ending_in(cls, features: int, rank: int) -> "Axes":
        return cls(tuple(range(rank - features)), tuple(range(rank - features, rank)))

    @property
    def order(self) -> tuple[int, ...]:
        return self.tokens + self.features

    def sides(self, shape: Shape) -> tuple[Shape, Shape]:
        return tuple(shape[n] for n in self.tokens), tuple(shape[n] for n in self.features)


AS_A_PICTURE = Axes((0, 2, 3), (1,))


class Lying(NamedTuple):
    """How tokens lie in a picture of this size.

    *Swapped* tokens go down its columns, and not along its rows. That is how torch's own attention
    layers have them: time first, and then samples.
    """

    size: Pair
    swapped: bool = False


class Views:
    """Keeps track of the tensors whose elements were moved out of pictures."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._chains = editor, Chains(editor)
        self._pictures: dict[str, int] = {}  # each with its place in their order
        self._entered: dict[tuple[object, ...], str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._chains

    def follow(self, node: Node) -> None:
        """Take note of a node that stays as it is: it may be a picture, or a move out of one."""
        editor, inputs = self._editor, node.inputs
        if split := node.op == "operator.getitem" and editor.makers.get(inputs[0]):
            inputs = split.inputs
        is_near = any(name in self or name in self._pictures for name in inputs)
        if (is_near and self._chains.follow(node)) or not editor.are_floats(node.name):
            return
        shape = editor.shape(node.name)
        if (is_near or node.op in _CONVOLUTIONS) and len(shape) == 4 and shape[0] == 1:
            self._pictures[node.name] = len(self._pictures)

    def define(self, name: str, picture: str, axes: Axes, lying: Lying | None = None) -> None:
        """Make the current node's result a view of this picture."""
        editor, shape, before = self._editor, self._editor.shape(name), len(self._editor.emitted)
        pixels = (3, 2) if lying and lying.swapped else (2, 3)
        rows = editor.transposed(picture, 0, *pixels, 1)
        rows = editor.reshaped(rows, *(shape[axis] for axis in axes.order))
        editor.redefined(editor.transposed(rows, *np.argsort(axes.order).tolist()))
        self._pictures[picture] = len(self._pictures)
        for move in (*editor.emitted[before:], editor.successor):
            self._chains.follow(move)

    def picture(self, name: str, axes: Axes, lying: Lying | None = None) -> str:
        """Return the tensor as a picture."""
        editor, (tokens, features) = self._editor, axes.sides(self._editor.shape(name))
        size, swapped = lying or Lying(_usual_size(tokens))
        order = tuple(axis for axis in axes.order if editor.shape(name)[axis] > 1)
        if (key := (name, order, size, swapped)) not in self._entered:
            sides = 1, math.prod(features), *(size[::-1] if swapped else size)
            planes = editor.reshaped(editor.transposed(name, *axes.features, *axes.tokens), *sides)
            self._entered[key] = editor.transposed(planes, 0, 1, 3, 2) if swapped else planes
        return self._entered[key]

    def broadcast(self, name: str, shape: Shape, axes: Axes, lying: Lying) -> str:
        """Return an operand as a picture, with all of the tokens or one, and so for features."""
        editor, own = self._editor, with_rank(self._editor.shape(name), len(shape))
        # Each layer has its own name for the same rotary table.
        same = editor.graph.constants[name].numpy().tobytes() if editor.are_weights(name) else name
        if (key := (same, own, shape, axes, lying)) not in self._entered:
            varying = [group for group in axes if any(own[axis] > 1 for axis in group)]
            wide = tuple(side if n in chain(*varying) else 1 for n, side in enumerate(shape))
            x = editor.reshaped(name, *own)
            # A constant too is repeated at run time, or each layer's loop would hold a copy.
            x = x if wide == own else editor.emit("expand", x, shape=wide)
            self._entered[key] = self.picture(x, axes, lying if axes.tokens in varying else None)
        return self._entered[key]

    def lying(self, name: str, axes: Axes) -> Lying | None:
        """Say how these tokens lie, if they are the pixels of the pictures that hold the tensor."""
        pieces = self._chains.pieces(name) if name in self else []
        if not pieces or not all(piece.source in self._pictures for piece in pieces):
            return None
        shape = self._editor.shape(name)
        size, *others = {self._editor.shape(piece.source)[2:] for piece in pieces}
        if others or math.prod(axes.sides(shape)[0]) != math.prod(size):
            return None
        tokens = [x.renumbered(WRITE, shape, _counting(shape, axes.tokens)) for x in pieces]
        for swapped in (False, True):
            if all(self._reading_pixels(piece, swapped=swapped).shift == 0 for piece in tokens):
                return Lying(size, swapped)
        return None

    def axes_of(self, name: str) -> Axes:
        """Find the axes of a view that step from pixel to pixel."""
        shape, piece = self._editor.shape(name), self._chains.pieces(name)[0]
        tokens: set[int] = set()
        if piece.source in self._pictures:
            piece = self._reading_pixels(piece, swapped=False).by_axes(WRITE, shape)
            steps = zip(piece.factors, piece.axes(WRITE, shape), strict=True)
            tokens = tokens.union(*(axes for factor, axes in steps if factor[READ].any()))
        return Axes(tuple(sorted(tokens)), tuple(sorted({*range(len(shape))} - tokens)))

    def latest_first(self, names: Iterable[str]) -> list[str]:
        """Sort those that are views by when their pictures were made."""

        def age(name: str) -> int:
            return -max(self._pictures.get(x.source, -1) for x in self._chains.pieces(name))

        return sorted(filter(self.__contains__, names), key=age)

    def _reading_pixels(self, piece: Piece, *, swapped: bool) -> Piece:
        shape = self._editor.shape(piece.source)
        return piece.renumbered(READ, shape, _counting(shape, (3, 2) if swapped else (2, 3)))


def _usual_size(tokens: Shape) -> Pair:
    """Guess a picture's size: the last axis longer than 1 is time, and the others are samples."""
    length = next((side for side in reversed(tokens) if side > 1), 1)
    return math.prod(tokens) // length, length


def _counting(shape: Shape, axes: tuple[int, ...]) -> list[np.ndarray]:
    """Offsets that count 0, 1, 2... along these axes, the last quickest, and ignore the others."""
    counts = dict(zip(axes, offsets_of(tuple(shape[axis] for axis in axes)), strict=True))
    return [counts.get(axis, np.zeros(side, np.int64)) for axis, side in enumerate(shape)]
