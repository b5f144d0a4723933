"""What every operator defines, and the checks that operators share."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import sizes
from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.weights import Weights

Check = Callable[[Any], bool]


class Batched(NamedTuple):
    """The shapes at a node, and which inputs hold samples along their first axis.

    The other inputs are the same for every sample.
    """

    shapes: Sequence[Shape]
    varies: Sequence[bool]
    result: Shape

    @property
    def only_first_varies(self) -> bool:
        return self.varies[0] and not any(self.varies[1:])

    def lines_up(self, number: int) -> bool:
        """Whether broadcasting pairs an input's samples with the result's, or gives it to each."""
        shape, rank = self.shapes[number], len(self.result)
        if self.varies[number]:
            return len(shape) == rank and shape[0] == self.result[0]
        return with_rank(shape, rank)[0] == 1

    @property
    def all_line_up(self) -> bool:
        return all(map(self.lines_up, range(len(self.shapes))))


class Operator:
    """All that the graph and its passes know of one operator. Each default is the cautious one."""

    arity = 1
    optional_inputs = 0
    # A check for each attribute. None if only the compiler makes it, so that no file may hold it.
    attrs: Mapping[str, Check] | None = None
    is_elementwise = False
    # What fusion may add to it, which it applies in this order: "rounding" (a scale and a zero
    # point), "residual" (the last input is added), "clamp" (a pair of bounds) and "pool" (the
    # largest of each 2x2 square).
    epilogue: tuple[str, ...] = ()
    weights: Weights | None = None

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        """Return the result's shape, and refuse all that a kernel could not take."""
        return shapes[0]

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        require(len(set(dtypes)) == 1, "its inputs are of different types")
        return dtypes[0]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        """Compute the result with torch. Kernels are checked against this."""
        raise NotImplementedError

    def flops(self, graph: Dataflow, node: Node) -> int:
        """Count 2 x the multiply-adds of its products, with zero weights left out."""
        return 0

    def by_sample(self, node: Node, given: Batched) -> bool:
        """Whether each sample's result depends on that sample alone, however many there are."""
        return False


def nonzeros(graph: Dataflow, name: str) -> int:
    """Count the elements of a value, less those that are known to be zero."""
    known = graph.constants.get(name)
    return graph.types[name].size if known is None else int(torch.count_nonzero(known))


def one_of(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def tuple_of(check: Check, count: int | None = None) -> Check:
    return lambda xs: type(xs) is tuple and count in (None, len(xs)) and all(map(check, xs))


INT, SIZE = one_of(int), one_of(int, sizes.Size)
BOOL, NUMBER, DTYPE = one_of(bool), one_of(int, float), one_of(torch.dtype)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def may_match(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be equal. Symbols pass, as shape rules run again on numbers."""
    return a == b or (len(a) == len(b) and all(map(sizes.may_equal, a, b)))


def may_reach(least: int, *sides: Any) -> bool:
    return all(
        sizes.bounds(side)[1] >= least if isinstance(side, sizes.Size) else _whole(side) >= least
        for side in sides
    )


def _whole(number: Any) -> int:
    require(type(number) is int, f"{number!r} is no whole number")
    return number


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    axes = list(zip(*(with_rank(shape, rank) for shape in shapes), strict=True))
    if any(len({side for side in axis if isinstance(side, int)} - {1}) > 1 for axis in axes):
        raise InputError(f"{' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(reduce(sizes.broadcast, axis) for axis in axes)


def with_rank(shape: Shape, rank: int) -> Shape:
    """Pad a shape with ones in front, as broadcasting reads it."""
    return (1,) * (rank - len(shape)) + tuple(shape)
