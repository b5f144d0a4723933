"""Lowers the operators of sequence models."""

import math

import numpy as np

from cocolab.compiler.cpu.program import Program
from cocolab.graph import Graph, Node
from cocolab.graph.node import Shape
from cocolab.graph.operators.movement import as_python_index
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layout import Grid, Layout, Stored
from cocolab.kernels.operators.attention import attention_step
from cocolab.kernels.operators.copying import copy_step, lookup_step
from cocolab.kernels.operators.layer_norm_softmax import normalising_steps
from cocolab.kernels.operators.recurrence import recurrence_steps
from cocolab.storage import Storage


class SequenceSteps:
    """A method for each operator, which adds its steps to the program and gives its result."""

    def __init__(
        self, program: Program, graph: Graph, storages: dict[str, Storage], lanes: int, threads: int
    ) -> None:
        self._program, self._graph, self._storages = program, graph, storages
        self._lanes, self._threads = lanes, threads

    def recurrence(self, node: Node) -> Stored:
        projected, _, bias, first = node.inputs
        result = self._new_plain(node)
        places = self._program.plain(projected).place(), self._program.plain(first).place()
        self._program += recurrence_steps(
            node.attrs["cell"],
            self._storages[node.name],
            self._array(bias),
            self._shape(node.name)[:2],
            (*places, result.place()),
            self._lanes,
            self._threads,
            backwards=node.attrs["backwards"],
        )
        return result

    def attention(self, node: Node) -> Stored:
        pictures = [self._program.stored(name, self._in_a_row(name)) for name in node.inputs]
        result, attrs = Stored.new(self._in_a_row(node.name)), node.attrs
        settings = attrs["heads"], attrs["scale"], self._threads
        masking = {name: attrs[name] for name in ("forgiving", "fills")}
        self._program += [attention_step(pictures, result, *settings, **masking)]
        return result

    def normalise(self, node: Node) -> Stored:
        x, *affine = node.inputs
        layout = self._program.layout_of(x) if self._program.is_tiled(x) else self._in_a_row(x)
        source, result = self._program.stored(x, layout), Stored.new(layout)
        settings = node.attrs["kind"], list(map(self._array, affine)), node.attrs["eps"]
        self._program += normalising_steps(*settings, source, result, self._threads)
        return result

    def embedding(self, node: Node) -> Stored:
        numbers, table = node.inputs[0], self._array(node.inputs[1])
        source, result = self._program.row_numbers(numbers, len(table)), self._new_plain(node)
        rows, places = math.prod(self._shape(numbers)), (source.place(), result.place())
        self._program += [lookup_step(table, rows, places, self._lanes, self._threads)]
        return result

    def copy(self, node: Node) -> Stored:
        attrs, result, written = node.attrs, self._new_plain(node), 0
        for name in node.inputs:
            reads, writes = _offsets(self._shape(name)), _offsets(self._shape(node.name))
            source = self._program.plain(name).place()
            if attrs["move"] == "transpose":
                reads = [reads[axis] for axis in attrs["order"]]
            elif attrs["move"] == "slice":
                picked = list(map(np.ndarray.__getitem__, reads, as_python_index(attrs["index"])))
                source = source._replace(start=int(sum(x for x in picked if not x.ndim)))
                reads = [x for x in picked if x.ndim] or _offsets(())
            else:
                side = self._shape(name)[attrs["axis"]]
                writes[attrs["axis"]], written = (
                    writes[attrs["axis"]][written:][:side],
                    written + side,
                )
            places = source, result.place()
            self._program += [copy_step(reads, writes, places, self._lanes, self._threads)]
        return result

    def _in_a_row(self, name: str) -> Layout:
        """With all the lanes spent on time, so that a vector's tokens are of one sample."""
        shape = self._shape(name)
        return Layout(shape, Grid(cols=self._lanes), (shape[2], ceil_div(shape[3], self._lanes)))

    def _new_plain(self, node: Node) -> Stored:
        return Stored.new(Layout.plain(self._shape(node.name)))

    def _shape(self, name: str) -> Shape:
        return self._graph.types[name].shape

    def _array(self, name: str) -> np.ndarray:
        return self._graph.constants[name].contiguous().numpy()


def _offsets(shape: Shape) -> list[np.ndarray]:
    """For each axis of a plain tensor, how far along each of its positions lies."""
    sides = shape or (1,)
    return [np.arange(side) * math.prod(sides[n + 1 :]) for n, side in enumerate(sides)]
