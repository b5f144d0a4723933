"""Decides which of the values that enter a plan are checked, and against what bounds.

Winograd's method mixes the pixels of a tile, so a huge one spoils outputs beyond its reach. int8
clips whatever lies outside its range, and has no NaN.
"""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from cocolab.compiler.explain import Row
from cocolab.compiler.passes.quantise.ranges import InputRange, Ranges
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.operators import suits_a_kernel
from cocolab.kernels.convolution.methods import method_shown_as
from cocolab.runtime.guard import Guard

LARGEST_FOR_WINOGRAD = 1e9
_MAY_HOLD_FILLS = (torch.int16, torch.int32, torch.int64)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def guards_for(graph: Graph, rows: Sequence[Row], ranges: Ranges) -> dict[str, Guard]:
    """A guard for each input, and each result of torch's, that reaches such a layer, by name."""
    to_winograd = _copied_in_for(graph, rows, _mixes_pixels)
    # A network that states its own levels means whatever lies beyond them to be clipped.
    is_calibrated = bool(ranges.layers or ranges.inputs)
    to_int8 = _copied_in_for(graph, rows, lambda row: is_calibrated and row.precision == "int8")
    seen = dict(ranges.inputs) if any(row.precision == "int8" for row in rows) else {}
    # A file may hold no ranges of its inputs, and then only a gap can tell a fill value.
    unknown = set() if seen else to_int8 & {source.name for source in graph.inputs}
    guards = {}
    for name in to_winograd | to_int8 | seen.keys():
        kind = graph.types[name]
        if suits_a_kernel(kind) or (name in to_winograd and kind.dtype in _MAY_HOLD_FILLS):
            low, high, run = _bounds(kind, seen.get(name))
            if name in to_winograd:
                low, high = np.clip([low, high], -LARGEST_FOR_WINOGRAD, LARGEST_FOR_WINOGRAD)
            plane = math.prod(kind.shape[-2:]) if name in to_winograd | unknown else 0
            guards[name] = Guard(tuple(low.tolist()), tuple(high.tolist()), run, plane)
    return guards


def may_spread_nan(rows: Sequence[Row]) -> bool:
    """Whether a loop, which can make NaN or infinity as `log` does, runs before a Winograd layer.

    No guard stands between two kernels, but whatever such a value spoils comes out as NaN.
    """
    kernels = [row.kernel for row in rows]
    return "loop" in kernels and any(map(_mixes_pixels, rows[kernels.index("loop") :]))


def _mixes_pixels(row: Row) -> bool:
    method = method_shown_as(row.kernel)
    return method is not None and method.mixes_pixels and row.precision != "int8"


def _copied_in_for(graph: Graph, rows: Sequence[Row], is_chosen: Callable[[Row], bool]) -> set[str]:
    """The values from outside the plan that reach a chosen layer through kernels alone."""
    reaching = set[str]()
    for node, row in reversed(list(zip(graph.nodes, rows, strict=True))):
        if row.kernel != "torch" and (is_chosen(row) or node.name in reaching):
            reaching.discard(node.name)
            reaching.update(_passed_on(graph, node))
    return reaching - graph.constants.keys()


def _passed_on(graph: Graph, node: Node) -> Collection[str]:
    """The inputs whose values reach the node's result.

    A mask is meant to hold huge values, and a softmax passes none of them on. Nor does an index,
    or whatever is only compared.
    """
    if node.op == "loop":
        reaching = {node.name}
        for inner in reversed(node.attrs["body"].nodes):
            reaching.update(_passed_on(graph, inner) if inner.name in reaching else ())
        return reaching.intersection(node.inputs)
    if node.op == "gather":
        return (node.inputs[node.attrs["lookup"].data],)
    if graph.types[node.name].dtype == torch.bool:
        return ()
    if node.op == "normalise" and node.attrs["kind"] == "softmax":
        return ()
    return node.inputs[:3] if node.op == "attention" else node.inputs


def _bounds(kind: TensorType, seen: InputRange | None) -> tuple[np.ndarray, np.ndarray, int]:
    """What calibration saw and as much again on each side, and the length of a channel's run."""
    if seen is None:
        return np.array([-_LARGEST_FLOAT]), np.array([_LARGEST_FLOAT]), kind.size
    low, high = np.minimum(seen.low, 0), np.maximum(seen.high, 0)
    if len(low) == 1 or kind.shape[seen.axis :][:1] != (len(low),):
        low, high, run = low.min(keepdims=True), high.max(keepdims=True), kind.size
    else:
        run = math.prod(kind.shape[seen.axis :][1:])
    # A channel that hardly moved in calibration, as a corner pixel, has the usual margin.
    widths = high - low
    moved = widths[widths > 0]
    margin = np.maximum(widths, np.median(moved) if len(moved) else 0)
    ends = np.array([low - margin, high + margin])
    low, high = np.where(np.isinf(ends), ends, ends.clip(-_LARGEST_FLOAT, _LARGEST_FLOAT))
    return low, high, run
