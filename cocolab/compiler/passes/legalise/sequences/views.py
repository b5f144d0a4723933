"""Keeps track of the tensors whose elements all lie in a picture of tokens.

A transformer reshapes, transposes and splits at every turn, to bring its heads to the front. None
of that need move anything. The same moves are made on the elements' coordinates instead, and a
layer then finds that what it wants is the picture as it lies, or some of its channels.

A tensor is *swapped* if its tokens go down the picture's columns, and not along its rows. That is
how torch's own attention layers have them: time first, and then samples.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cocolab.compiler.passes.editor import Editor
from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.movement import WHOLE
from cocolab.graph.windows import Pair
from cocolab.kernels.operators.transpose import TO_CHANNELS, TO_ROWS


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
_MOST_CROPPED = 1 / 4  # of the times; more are quicker to copy than to move to other lanes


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

    def define(self, name: str, picture: str, axes: Axes, *, swapped: bool = False) -> None:
        """Record that the current node's result is in this picture. A plain reader gets a copy."""
        editor, shape = self._editor, self._editor.shape(name)
        numbers = self._numbers(picture, shape, axes, swapped=swapped)
        self._views[name] = View(picture, *(np.broadcast_to(each, shape) for each in numbers))
        rows = editor.add("transpose", picture, order=TO_ROWS, of_tokens=True)
        rows = editor.transposed(rows, 0, 2, 1, 3) if swapped else rows
        rows = editor.reshaped(rows, *(shape[axis] for axis in axes.order))
        editor.redefined(editor.transposed(rows, *np.argsort(axes.order).tolist()))

    def leave(self, name: str) -> bool:
        """Whether the current node's result is a whole picture again, as after ConvNeXt's layers.

        If so it is a view no more, and the convolutions that follow read it where it lies.
        """
        picture, shape = self._views[name].picture, self._editor.shape(name)
        if shape != self._editor.shape(picture) or not self.size_of(name, AS_A_PICTURE):
            return False
        del self._views[name]
        self._editor.renamed(picture)
        return True

    def crop(self, name: str) -> bool:
        """Whether the current node's result is all of its picture at a few neighbouring times.

        If so it gets a picture of its own, and the layers before it may skip the other times.
        """
        editor, view = self._editor, self._views[name]
        shape, (_, channels, samples, length) = editor.shape(name), editor.shape(view.picture)
        count = math.prod(shape[:-1]) // samples
        if shape[-1:] != (channels,) or not 0 < count <= _MOST_CROPPED * length:
            return False
        first, axes = int(view.tokens.flat[0]), Axes.ending_in(1, len(shape))
        tokens, features = (_counting(shape, own) for own in axes)
        in_picture = tokens // count * length + first + tokens % count
        is_inside = tokens.size == samples * count and first + count <= length
        if not (
            is_inside and (view.tokens == in_picture).all() and (view.features == features).all()
        ):
            return False
        self.define(name, cropped(editor, view.picture, range(first, first + count)), axes)
        return True

    def size_of(self, name: str, axes: Axes, *, swapped: bool = False) -> Pair | None:
        """Return the size of the picture that holds the tensor in this way, if one does."""
        if name not in self._views:
            return None
        (picture, tokens, features), shape = self._views[name], self._editor.shape(name)
        size = self._editor.shape(picture)[2:]
        if math.prod(axes.sides(shape)[0]) != math.prod(size):
            return None
        wanted = self._numbers(picture, shape, axes, swapped=swapped)
        found = _compact(tokens), _compact(features) - features.flat[0]
        return size if all((a == b).all() for a, b in zip(found, wanted, strict=True)) else None

    def is_swapped(self, name: str, axes: Axes) -> bool:
        return not self.size_of(name, axes) and bool(self.size_of(name, axes, swapped=True))

    def as_it_lies(self, name: str, axes: Axes) -> str:
        """Slice out the channels of its picture in which `size_of` has found a tensor."""
        editor, (picture, _, features) = self._editor, self._views[name]
        first, channels = int(features.flat[0]), math.prod(axes.sides(editor.shape(name))[1])
        if channels == editor.shape(picture)[1]:
            return picture
        index = WHOLE, (first, first + channels, 1), WHOLE, WHOLE
        return editor.add("slice", picture, index=index)

    def picture(self, name: str, axes: Axes, size: Pair | None = None) -> str:
        """Return the tensor as a picture: of this size, or else of whichever needs no copy."""
        known = self.size_of(name, axes)
        size = size or known or _usual_size(axes.sides(self._editor.shape(name))[0])
        if size == known:
            return self.as_it_lies(name, axes)
        if (name, axes, size) not in self._entered:
            self._entered[name, axes, size] = self._enter(name, axes, size)
        return self._entered[name, axes, size]

    def _enter(self, name: str, axes: Axes, size: Pair) -> str:
        editor = self._editor
        channels = math.prod(axes.sides(editor.shape(name))[1])
        if self.size_of(name, axes, swapped=True) == size[::-1]:
            return editor.add("transpose", self.as_it_lies(name, axes), order=(0, 1, 3, 2))
        turn = editor.made_by(name, "transpose")
        was_a_picture = turn and tuple(turn.attrs["order"][n] for n in axes.order) == TO_ROWS
        if turn and was_a_picture and editor.shape(turn.inputs[0]) == (1, channels, *size):
            return turn.inputs[0]
        rows = editor.reshaped(editor.transposed(name, *axes.order), 1, *size, channels)
        return editor.add("transpose", rows, order=TO_CHANNELS, of_tokens=True)

    def _numbers(
        self, picture: str, shape: Shape, axes: Axes, *, swapped: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Number the token and the feature of each element of a tensor that fills the picture."""
        tokens, features = (_counting(shape, own) for own in axes)
        if swapped:
            rows, cols = self._editor.shape(picture)[2:]
            tokens = tokens % rows * cols + tokens // rows
        return tokens, features


def cropped(editor: Editor, picture: str, times: range) -> str:
    index = WHOLE, WHOLE, WHOLE, (times.start, times.stop, 1)
    return editor.add("slice", picture, index=index, of_tokens=True)


def times_kept_by(node: Node) -> range | None:
    """Return the times, if `cropped` made the node."""
    is_crop = node.op == "slice" and "of_tokens" in node.attrs
    return range(*node.attrs["index"][3]) if is_crop else None


def _usual_size(tokens: Shape) -> Pair:
    """Guess a picture's size: the last axis longer than 1 is time, and the others are samples."""
    length = next((side for side in reversed(tokens) if side > 1), 1)
    return math.prod(tokens) // length, length


def _counting(shape: Shape, axes: tuple[int, ...]) -> np.ndarray:
    """Count 0, 1, 2... along these axes, the last quickest, and broadcast along the others."""
    sides = [shape[axis] for axis in axes] + [1] * (len(shape) - len(axes))
    numbers = np.arange(math.prod(sides), dtype=np.int32).reshape(sides)
    return np.moveaxis(numbers, range(len(axes)), axes)


def _compact(array: np.ndarray) -> np.ndarray:
    """Drop the repeats that broadcasting made."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]
