"""Lowers element-wise work: sums and clamps to maps, and chains of any operators to loops."""

import itertools
import math

import numpy as np

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.cpu.program import CpuProgram
from cocolab.compiler.flags import Flags
from cocolab.compiler.formulas import Read, formula_of
from cocolab.compiler.limits import Verdict, always, require, takes_types
from cocolab.compiler.passes.fusion import as_loop
from cocolab.graph import Graph, Node
from cocolab.graph.node import Shape
from cocolab.graph.operators import UNBOUNDED
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.elementwise import map_step
from cocolab.kernels.operators.loop import Operand, Reading, loop_step

Source = Read | np.ndarray  # computed, or constant

# Starting a run costs as much as several vectors do. A constant is repeated, up to this size, if
# that makes runs of this length.
_LARGEST_REPEATED, _LONG_RUN = 2**14, 256


def _takes_sum(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return takes_types(graph, flags, node) and require(
        len({graph.types[name] for name in node.inputs}) == 1 and graph.types[node.name].shape,
        "its kernel adds tensors of one shape",
    )


def _map(cpu: CpuLowering, node: Node) -> str:
    layout = cpu.program.layout_of(node.inputs[0])
    sources = [cpu.program.stored(name, layout) for name in node.inputs]
    cpu.program.define(node.name, mapped(cpu, node, sources))
    return "map"


def mapped(
    cpu: CpuLowering, node: Node, sources: list[Stored], affine: np.ndarray | None = None
) -> Stored:
    """Add a step that sums the sources and applies the node's clamp, and give its result."""
    result, clamp = Stored.new(sources[0].layout), node.attrs.get("clamp", UNBOUNDED)
    cpu.program.append(map_step(sources, result, clamp, affine, cpu.lanes, cpu.threads))
    return result


def _loop(cpu: CpuLowering, node: Node) -> str:
    """Pick the layout that a loop works in, and say how it walks each operand."""
    if node.name in cpu.taken:
        return "loop"
    program, graph = cpu.program, cpu.graph
    shape, formula = node.attrs["shape"], formula_of(graph, cpu.codings.body_of(node))
    sources = [_source(graph, operand, len(shape)) for operand in formula.operands]
    wanted_plain = node.name not in cpu.wanted_in_tiles
    # In tiles, what lies beyond the picture would fail a check.
    tiles = None if formula.has_checks else _tiles_to_keep(program, sources, shape, wanted_plain)
    coding = cpu.codings.results.get(node.name) if tiles else None
    result = program.new(node.name, tiles, coding)
    if tiles is None:
        walk, (written, *operands) = _on_plain(program, sources, result, shape)
    else:
        walk = tiles.slices, tiles.shape[1], tiles.tile[0] * tiles.row_stride
        strides = result.layout.slice_stride, tiles.channel_stride
        written = Operand(result.place(), "stream", strides)
        operands = [_on_tiles(program, source, tiles) for source in sources]
    settings = walk, cpu.lanes, cpu.threads, coding
    program.append(loop_step(formula.instructions, operands, written, *settings))
    cpu.watch_for_nan(node)
    return "loop"


def _quantise(cpu: CpuLowering, node: Node) -> str:
    """Leave the rounding to the layers around it, if all its readers take codes."""
    if node.name not in cpu.codings.results:
        return _loop(cpu, as_loop(cpu.graph, [node]))
    cpu.program.define(node.name, cpu.program.stored(node.inputs[0]))
    return "codes"


def _source(graph: Graph, operand: Read | float, rank: int) -> Source:
    if isinstance(operand, float):
        return np.full((1,) * rank, operand, np.float32)
    if operand.name in graph.constants:
        return graph.constants[operand.name].float().numpy(force=True).reshape(operand.shape)
    return operand


def _tiles_to_keep(
    program: CpuProgram, sources: list[Source], shape: Shape, wanted_plain: bool
) -> Layout | None:
    """The layout of an operand that lies in tiles, unless it is better to work on plain ones."""
    computed = [source for source in sources if isinstance(source, Read)]
    tiled = [x.name for x in computed if x.shape == shape and program.is_tiled(x.name)]
    if not tiled or (wanted_plain and all(map(program.has_plain_copy, tiled))):
        return None
    if len(shape) != 4 or any(x.shape[2:] not in ((1, 1), shape[2:]) for x in computed):
        return None
    layout = program.layout_of(tiled[0])
    lacks_lanes = any(x.shape[0] < layout.grid.samples and x.shape[2:] != (1, 1) for x in computed)
    return None if lacks_lanes else layout


def _on_tiles(program: CpuProgram, source: Source, tiles: Layout) -> Operand:
    """How to walk an operand in tiles, a channel of a slice at a time.

    What lies beyond the picture is computed and ignored.
    """
    samples, channels, *picture = source.shape
    reading: Reading
    if picture != [1, 1]:
        shape = (max(samples, tiles.grid.samples), channels, *tiles.shape[2:])
        reading, layout = "stream", Layout(shape, tiles.grid, tiles.tile)
    elif samples > 1 and tiles.grid.samples > 1:
        reading, layout = "vector", Layout(source.shape, tiles.grid, (1, 1))
    else:
        reading, layout = "number", Layout.plain(source.shape)
    strides = layout.slice_stride * (layout.slices > 1), layout.channel_stride * (channels > 1)
    if isinstance(source, np.ndarray):
        return Operand(layout.filled_with(source), reading, strides)
    if program.is_tiled(source.name):
        return Operand(program.stored(source.name, layout).place(), reading, strides)
    plain = Stored(program.plain(source.name).buffer, Layout.plain(source.shape))
    return Operand(program.converted(plain, layout).place(), reading, strides)


def _on_plain(
    program: CpuProgram, sources: list[Source], result: Stored, shape: Shape
) -> tuple[Shape, list[Operand]]:
    """How to walk plain operands.

    Neighbouring axes become one wherever each operand has both of them or neither.
    """
    sources = [_repeated(x, shape) if isinstance(x, np.ndarray) else x for x in sources]
    shapes = [shape, *(source.shape for source in sources)]
    axes = [axis for axis, side in enumerate(shape) if side > 1]
    merged = itertools.groupby(axes, key=lambda axis: [each[axis] > 1 for each in shapes])
    groups = [list(group) for _, group in merged] or [[]]
    walks = [[math.prod(each[axis] for axis in group) for group in groups] for each in shapes]
    data = [x if isinstance(x, np.ndarray) else program.plain(x.name).place() for x in sources]
    operands = [
        Operand(
            where,
            "stream" if sides[-1] > 1 else "number",
            tuple(math.prod(sides[n + 1 :]) * (side > 1) for n, side in enumerate(sides[:-1])),
        )
        for where, sides in zip([result.place(), *data], walks, strict=True)
    ]
    return tuple(walks[0]), operands


def _repeated(constant: np.ndarray, shape: Shape) -> np.ndarray:
    """Repeat a constant to make long runs, as a mean of three colours along a row of NHWC."""
    first = len(shape)
    while first and math.prod(shape[first:]) < _LONG_RUN:
        first -= 1
    wider = (*constant.shape[:first], *shape[first:])
    varies = math.prod(constant.shape[first:]) > 1
    return (
        np.broadcast_to(constant, wider)
        if varies and math.prod(wider) <= _LARGEST_REPEATED
        else constant
    )


LOWERERS = {
    "add": CpuLowerer(_takes_sum, _map, Tiles.KEEPS, is_cheap=True),
    "clamp": CpuLowerer(takes_types, _map, Tiles.KEEPS, is_cheap=True),
    "quantise": CpuLowerer(takes_types, _quantise, Tiles.KEEPS),
    "loop": CpuLowerer(always, _loop, Tiles.KEEPS),
}
