"""The reductions and pools that the compiler makes of calls. All others are written in these."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import Operator
from cocolab.graph.operators.layers import windows_of
from cocolab.graph.windows import Spans, Window

_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


class Reduce(Operator):
    """Takes the "sum", "prod", "max" or "min" over `axes`, which stay with a side of 1.

    A sum is divided by `divisor`.
    """

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return tuple(1 if n in node.attrs["axes"] else side for n, side in enumerate(shapes[0]))

    def run(self, node: Node, *values: Tensor) -> Tensor:
        (x,) = values
        for axis in node.attrs["axes"]:
            x = _IN_TORCH[node.attrs["kind"]](x, axis, True)
        return x / node.attrs["divisor"]


class Pool(Operator):
    """Takes the "max", "mean" or "sum" of windows along the last axes, which become of `size`.

    With no `windows` it is adaptive. With `count_padding`, a mean counts the padding.
    """

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        return *shapes[0][: -len(node.attrs["size"])], *node.attrs["size"]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        (x,), is_max = values, node.attrs["kind"] == "max"
        every = spans_of(node, tuple(x.shape), self.shape(node, tuple(x.shape)))
        for axis, spans in enumerate(every, -len(every)):
            taps, rows = torch.arange(max(1, spans.counts.max())), x.movedim(axis, -1)
            cells = torch.tensor(spans.start)[:, None] + taps * spans.step
            is_inside = taps < torch.tensor(spans.counts)[:, None]
            terms = rows[..., cells * is_inside].where(is_inside, -torch.inf if is_max else 0)
            rows = terms.amax(-1) if is_max else terms.sum(-1) / torch.tensor(spans.divisor)
            x = rows.movedim(-1, axis)
        return x


def sliding_of(node: Node) -> tuple[Window, ...]:
    """Return the windows of any pool, one for each of its axes. An adaptive pool has none."""
    return windows_of(node) if "taps" in node.attrs else node.attrs.get("windows", ())


def spans_of(node: Node, source: Shape, result: Shape) -> list[Spans]:
    """Return what each output of any pool covers, along each of the pool's axes."""
    windows, count_padding = sliding_of(node), node.attrs.get("count_padding", False)
    first = -len(windows or node.attrs["size"])
    if not windows:
        return list(map(Spans.adaptive, source[first:], result[first:]))
    every = [
        Spans.sliding(given, made, window, count_padding=count_padding)
        for given, made, window in zip(source[first:], result[first:], windows, strict=True)
    ]
    is_sum = node.attrs.get("kind") == "sum"
    return (
        [spans._replace(divisor=np.ones_like(spans.divisor)) for spans in every]
        if is_sum
        else every
    )


REDUCTIONS: dict[str, Operator] = {"reduce": Reduce(), "pool": Pool()}
