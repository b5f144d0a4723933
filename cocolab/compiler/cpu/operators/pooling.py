"""Lowers reductions and pools."""

import math

import numpy as np

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.limits import is_small_pool, takes_types, takes_with_fast_math
from cocolab.graph import Node
from cocolab.graph.node import Shape
from cocolab.graph.operators.reductions import sliding_of, spans_of
from cocolab.graph.windows import Spans, Window
from cocolab.kernels.layout import Layout, Stored, layouts_for_window
from cocolab.kernels.operators.pooling import tiled_pool_step
from cocolab.kernels.operators.reduction import along_an_axis, on_plain, on_tiles, reduction_steps


def _reduce(cpu: CpuLowering, node: Node) -> str:
    settings = (node.attrs[name] for name in ("kind", "axes", "divisor"))
    _over_whole_axes(cpu, node, *settings)
    return "reduce"


def _over_whole_axes(
    cpu: CpuLowering, node: Node, kind: str, axes: tuple[int, ...], divisor: float
) -> None:
    """Reduce the node's input in the layout that it has."""
    program, (x,) = cpu.program, node.inputs
    grid = program.layout_of(x).grid
    if grid.lanes > 1 and len(cpu.shape(x)) == 4 and not (0 in axes and grid.samples > 1):
        source = program.stored(x, program.layout_of(x))
        walk, layout = on_tiles(source.layout, axes, cpu.lanes)
        result = program.new(node.name, layout)
    else:
        source, result = program.plain(x), program.new(node.name)
        walk = on_plain(cpu.shape(x), axes, cpu.lanes)
    program += reduction_steps(kind, walk, source, result, cpu.threads, divisor)


def _max_pool(cpu: CpuLowering, node: Node) -> str:
    if not is_small_pool(node):
        return _pool(cpu, node)
    _on_tiles(cpu, node, None)
    return "pool"


def _pool(cpu: CpuLowering, node: Node) -> str:
    """Lower any pool: as a reduction, or in its input's tiles, or else an axis at a time."""
    shape, result = cpu.shape(node.inputs[0]), cpu.shape(node.name)
    kind = "max" if node.op == "max_pool2d" or node.attrs.get("kind") == "max" else "sum"
    every = spans_of(node, shape, result)
    numbered = enumerate(every, len(shape) - len(every))
    busy = {axis: spans for axis, spans in numbered if not _is_idle(spans, shape[axis])}
    is_a_picture = len(shape) == 4 and len(sliding_of(node)) == 2
    if all(spans.counts.tolist() == [shape[axis]] for axis, spans in busy.items()):
        divisor = math.prod(float(spans.divisor[0]) for spans in busy.values())
        _over_whole_axes(cpu, node, kind, tuple(busy), divisor)
    elif is_a_picture and is_small_pool(node) and cpu.program.is_tiled(node.inputs[0]):
        _on_tiles(cpu, node, [spans.divisor for spans in every] if kind == "sum" else None)
    else:
        _axis_by_axis(cpu, node, kind, busy)
    return "pool"


def _is_idle(spans: Spans, side: int) -> bool:
    """Whether each cell of the axis comes out as it went in."""
    are_single = (spans.counts == 1).all() and (spans.divisor == 1).all()
    return bool(are_single) and np.array_equal(spans.start, np.arange(side))


def _axis_by_axis(cpu: CpuLowering, node: Node, kind: str, busy: dict[int, Spans]) -> None:
    """The last axis gives no vectors, so it comes when the others have shrunk the tensor."""
    program, (x,) = cpu.program, node.inputs
    source, shape = program.plain(x), cpu.shape(x)
    for axis, spans in busy.items():
        walk = along_an_axis(shape, axis, spans, cpu.lanes)
        shape = (*shape[:axis], len(spans.start), *shape[axis + 1 :])
        result = program.new(node.name) if axis == max(busy) else Stored.new(Layout.plain(shape))
        program += reduction_steps(kind, walk, source, result, cpu.threads)
        source = result


def _on_tiles(cpu: CpuLowering, node: Node, divisors: list[np.ndarray] | None) -> None:
    program, (x,), (down, across) = cpu.program, node.inputs, sliding_of(node)
    shape, windows = cpu.shape(node.name), (down, across)
    reads, _ = layouts_for_window(program.layout_of(x), shape, windows, cpu.lanes)
    source = program.stored(x, reads)
    if divisors is None and _is_worth_two_passes(down, across):
        narrowed = (*cpu.shape(x)[:3], shape[3])
        source, windows = _pooled(cpu, narrowed, source, (Window(), across), None), (down, Window())
    program.define(node.name, _pooled(cpu, shape, source, windows, divisors))


def _is_worth_two_passes(down: Window, across: Window) -> bool:
    """Whether the largest is found sooner along each row first, as in a detector's wide pools."""
    return down.stride == across.stride == 1 and min(down.taps, across.taps) > 3


def max_pooled(
    cpu: CpuLowering, node: Node, source: Stored, windows: tuple[Window, Window]
) -> Stored:
    """Add a step that pools `source` to the node's shape, and give its result."""
    return _pooled(cpu, cpu.shape(node.name), source, windows, None)


def _pooled(
    cpu: CpuLowering,
    shape: Shape,
    source: Stored,
    windows: tuple[Window, Window],
    divisors: list[np.ndarray] | None,
) -> Stored:
    reads, writes = layouts_for_window(source.layout, shape, windows, cpu.lanes)
    source, result = cpu.program.converted(source, reads), Stored.new(writes, source.coding)
    cpu.program.append(tiled_pool_step(windows, divisors, source, result, cpu.threads))
    return result


LOWERERS = {
    "reduce": CpuLowerer(takes_with_fast_math, _reduce, Tiles.KEEPS, is_cheap=True),
    "pool": CpuLowerer(takes_with_fast_math, _pool, Tiles.KEEPS),
    "max_pool2d": CpuLowerer(takes_types, _max_pool, Tiles.NEEDS),
    "avg_pool2d": CpuLowerer(takes_types, _pool, Tiles.KEEPS),
    "adaptive_avg_pool2d": CpuLowerer(takes_types, _pool),
}
