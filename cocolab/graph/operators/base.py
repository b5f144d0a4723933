"""What every operator defines, and the checks that shape rules share."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import sizes
from cocolab.graph.node import Node, Shape


class Operator:
    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return shapes[0]

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        require(len(set(dtypes)) == 1, "its inputs are of different types")
        return dtypes[0]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        raise NotImplementedError


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def may_match(a: Shape, b: Shape) -> bool:
    """Sizes that are still symbols pass, as the shape rules run again once they are numbers."""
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
    """With ones in front, as broadcasting reads it."""
    return (1,) * (rank - len(shape)) + tuple(shape)
