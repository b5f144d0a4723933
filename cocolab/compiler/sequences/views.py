"""Keeps track of the tensors whose elements all lie in a picture of tokens.

A transformer reshapes, transposes and splits at every turn, to bring its heads to the front. None
of that need move anything. The same moves are made on the elements' coordinates instead, and a
layer then finds that what it wants is the picture as it lies, or some of its channels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cocolab.compiler.sequences.editor import Editor
from cocolab.graph.node import Shape
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.windows import Pair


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


class View(NamedTuple):
    """For each element of a tensor, its token and its feature in `picture`."""

    picture: str
    tokens: np.ndarray
    features: np.ndarray


class Views:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._views: dict[str, View] = {}
        self._entered: dict[tuple[str, Axes, Pair], str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def follow(self, name: str, source: str, move: Callable[[np.ndarray], np.ndarray]) -> None:
        picture, tokens, features = self._views[source]
        self._views[name] = View(picture, move(tokens), move(features))

    def define(self, name: str, picture: str, axes: Axes) -> None:
        """The current node's result is in this picture. Whoever wants it plain gets a copy."""
        editor, shape = self._editor, self._editor.shape(name)
        spread = (np.broadcast_to(_counting(shape, own), shape) for own in axes)
        self._views[name] = View(picture, *spread)
        rows = editor.add("transpose", picture, order=(0, 2, 3, 1))
        rows = editor.reshaped(rows, *(shape[axis] for axis in axes.order))
        editor.redefined(editor.transposed(rows, *np.argsort(axes.order).tolist()))

    def size_of(self, name: str, axes: Axes) -> Pair | None:
        """The rows and columns of the picture that holds the tensor in this way, if one does."""
        if self._first_channel(name, axes) is None:
            return None
        return self._editor.shape(self._views[name].picture)[2:]

    def picture(self, name: str, axes: Axes, size: Pair | None = None) -> str:
        """The tensor as a picture: of this size, or else of whichever needs no copy."""
        editor, known = self._editor, self.size_of(name, axes)
        tokens, features = axes.sides(editor.shape(name))
        size, channels = size or known or _usual_size(tokens), math.prod(features)
        if size == known:
            picture, first = self._views[name].picture, self._first_channel(name, axes) or 0
            if channels == editor.shape(picture)[1]:
                return picture
            index = WHOLE, (first, first + channels, 1), WHOLE, WHOLE
            return editor.add("slice", picture, index=index)
        if (name, axes, size) not in self._entered:
            rows = editor.reshaped(editor.transposed(name, *axes.order), 1, *size, channels)
            self._entered[name, axes, size] = editor.add("transpose", rows, order=(0, 3, 1, 2))
        return self._entered[name, axes, size]

    def _first_channel(self, name: str, axes: Axes) -> int | None:
        if name not in self._views:
            return None
        (picture, tokens, features), shape = self._views[name], self._editor.shape(name)
        first = int(features.flat[0])
        fits = (
            math.prod(axes.sides(shape)[0]) == math.prod(self._editor.shape(picture)[2:])
            and (_compact(tokens) == _counting(shape, axes.tokens)).all()
            and (_compact(features) == _counting(shape, axes.features) + first).all()
        )
        return first if fits else None


def _usual_size(tokens: Shape) -> Pair:
    """The last axis that is longer than 1 is usually time, and the others count samples."""
    length = next((side for side in reversed(tokens) if side > 1), 1)
    return math.prod(tokens) // length, length


def _counting(shape: Shape, axes: tuple[int, ...]) -> np.ndarray:
    """0, 1, 2... along these axes, the last of them quickest. It broadcasts along the others."""
    sides = [shape[axis] for axis in axes] + [1] * (len(shape) - len(axes))
    numbers = np.arange(math.prod(sides), dtype=np.int32).reshape(sides)
    return np.moveaxis(numbers, range(len(axes)), axes)


def _compact(array: np.ndarray) -> np.ndarray:
    """Without the repeats that broadcasting made."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]
