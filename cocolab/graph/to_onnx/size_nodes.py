"""ONNX nodes that compute sizes as the network runs, from as few tensors' shapes as will do."""

import functools
import itertools
from collections.abc import Sequence

import torch
from onnx import TensorProto

from cocolab.graph.node import Shape
from cocolab.graph.sizes import Atom, Dim, Size, bounds, symbol
from cocolab.graph.to_onnx.writer import Writer

_MOST_CANDIDATES = 16


class SizeNodes:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._holders: dict[Size, dict[Shape, str]] = {}

    def note(self, name: str, shape: Shape) -> None:
        """Record that a value has been written, so that its sizes can be read from it."""
        for side in shape:
            if isinstance(side, Size):
                holders = self._holders.setdefault(side, {})
                if len(holders) < _MOST_CANDIDATES:
                    holders.setdefault(shape, name)

    def vector(self, sizes: Sequence[Dim]) -> list[int] | str:
        """The numbers themselves, or the name of a value that holds them."""
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return list(sizes)  # type: ignore[arg-type]
        pieces = []
        while sizes:
            piece, length = self._start_of(sizes)
            pieces.append(piece)
            sizes = sizes[length:]
        return self._writer.shared("Concat", *pieces, axis=0) if len(pieces) > 1 else pieces[0]

    def _start_of(self, sizes: tuple[Dim, ...]) -> tuple[str, int]:
        """A value that holds the first of these sizes, and how many of them it holds."""
        first = sizes[0]
        if isinstance(first, int):
            numbers = list(itertools.takewhile(lambda size: isinstance(size, int), sizes))
            return self._numbers(numbers), len(numbers)
        if first not in self._holders:
            return self._formula(first), 1
        runs = (
            (_common_length(shape[axis:], sizes), axis, shape, name)
            for shape, name in self._holders[first].items()
            for axis in range(len(shape))
        )
        length, axis, shape, name = max(runs, key=lambda run: run[0])
        write = self._writer.shared
        if length == len(shape):
            return write("Shape", name), length
        if self._writer.opset >= 15:
            return write("Shape", name, start=axis, end=axis + length), length
        return write("Gather", write("Shape", name), indices=[*range(axis, axis + length)]), length

    def _one(self, size: Dim) -> str:
        return self._start_of((size,))[0]

    def _numbers(self, numbers: Sequence[Dim]) -> str:
        return self._writer.constant(torch.tensor(numbers, dtype=torch.int64))

    def _formula(self, size: Size) -> str:
        terms = (
            self._joined("Mul", [*map(self._atom, atoms), *self._factor(times, bool(atoms))])
            for atoms, times in size.terms
        )
        return self._joined("Add", list(terms))

    def _factor(self, times: int, has_others: bool) -> list[str]:
        return [] if times == 1 and has_others else [self._numbers([times])]

    def _joined(self, op_type: str, names: list[str]) -> str:
        return functools.reduce(functools.partial(self._writer.shared, op_type), names)

    def _atom(self, atom: Atom) -> str:
        alone = symbol(atom.parts[0]) if atom.kind == "symbol" else Size((((atom,), 1),))
        if alone in self._holders:
            return self._one(alone)
        write, parts = self._writer.shared, [self._one(part) for part in atom.parts]
        if atom.kind == "floordiv":
            top, bottom = parts
            if min(bounds(part)[0] for part in atom.parts) < 0:  # Div rounds towards zero
                top = write("Sub", top, write("Mod", top, bottom))
            return write("Div", top, bottom)
        if atom.kind == "mod":
            return write("Mod", *parts)
        if atom.kind == "broadcast":
            ones = self._numbers([1])
            return functools.reduce(
                lambda a, b: write("Where", write("Equal", a, ones), b, a), parts
            )
        if self._writer.opset >= 12:
            return write(atom.kind.title(), *parts)
        floats = (write("Cast", part, to=TensorProto.DOUBLE) for part in parts)
        return write("Cast", write(atom.kind.title(), *floats), to=TensorProto.INT64)


def _common_length(a: Shape, b: Shape) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))
