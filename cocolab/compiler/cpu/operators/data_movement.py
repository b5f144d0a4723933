"""Lowers views, and moves: concats and slices of channels, shuffles, resizes, pads and crops."""

import numpy as np
import torch

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict, require, takes_move, takes_types
from cocolab.compiler.moves import (
    MOVES,
    kind_of_move,
    pictures_of,
    reach_of,
)
from cocolab.graph import Graph, Node
from cocolab.graph.node import Shape
from cocolab.graph.operators import run_checked
from cocolab.graph.windows import Window
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layout import Grid, Layout, Stored, layouts_for_window
from cocolab.kernels.operators.elementwise import copy_channels_steps
from cocolab.kernels.operators.resampling import Taps, resample_step


def _reshape(cpu: CpuLowering, node: Node) -> str:
    buffer = cpu.program.plain(node.inputs[0]).buffer
    cpu.program.define(node.name, Stored(buffer, Layout.plain(node.attrs["shape"])))
    return "view"


def _takes_transpose(graph: Graph, flags: Flags, node: Node) -> Verdict:
    has_four_axes = len(node.attrs["order"]) == 4
    return takes_types(graph, flags, node) and require(has_four_axes, "its kernel takes four axes")


def _transpose(cpu: CpuLowering, node: Node) -> str:
    cpu.program.define_transposed(node.name, node.inputs[0], tuple(node.attrs["order"]))
    return "view"


def _move(cpu: CpuLowering, node: Node) -> str:
    program, graph, lanes, threads = cpu.program, cpu.graph, cpu.lanes, cpu.threads
    kind, shape = kind_of_move(graph, node), cpu.shape(node.name)
    given = {name: program.layout_of(name) for name in pictures_of(node)}
    tiled = [layout for layout in given.values() if layout.grid.lanes > 1]
    if tiled:  # the largest part is spared a conversion
        like = max(tiled, key=lambda layout: layout.shape[1])
    else:
        like, _ = layouts_for_window(Layout.plain(shape), shape, (Window(), Window()), lanes)
    if kind in ("concat", "channels"):
        result, written = program.new(node.name, Layout(shape, like.grid, like.tile)), 0
        for name in node.inputs:
            part = program.stored(name, Layout(given[name].shape, like.grid, like.tile))
            channels = range(part.layout.shape[1])
            if kind == "channels":
                channels = channels[slice(*node.attrs["index"][1])]
            program += copy_channels_steps(part, channels, result, written, lanes, threads)
            written += len(channels)
        return "move"
    ((name, reads),) = given.items()
    source = program.stored(name, reads if tiled else _snug(reads.shape, like.grid))
    if kind == "shuffle":
        down, across = (Taps.shuffling(n, shape[2] // reads.shape[2]) for n in reads.shape[2:])
    else:
        down, across = (taps_of(graph, node, axis) for axis in (2, 3))
    result = program.new(node.name, _snug(shape, like.grid))
    program.append(resample_step(down, across, source, result, threads))
    return "move"


def _snug(shape: Shape, grid: Grid) -> Layout:
    """The smallest tiles that hold the picture, which is what the next layer wants."""
    return Layout(shape, grid, (ceil_div(shape[2], grid.rows), ceil_div(shape[3], grid.cols)))


def taps_of(graph: Graph, node: Node, axis: int) -> Taps:
    """The pixels that each output reads along an axis, and their weights.

    They are found by running the operator, so its own rule for coordinates holds, ties too.
    A ramp shows which pixel is nearest to each output. Then stripes that light every third pixel,
    say, show the weights of that pixel and of its two neighbours, one at a time.
    """
    shape, settings = graph.types[node.inputs[0]].shape, node.inputs[1:]

    def response(values: np.ndarray) -> np.ndarray:
        line = torch.from_numpy(values).float()
        picture = (line[:, None] if axis == 2 else line).expand(shape).contiguous()
        operands = [picture, *(graph.constants[name] for name in settings)]
        plane = run_checked(node, operands, graph.types[node.name])[0, 0]
        return plane.amax(dim=3 - axis).numpy()  # the other axis may have been padded with zeros

    positions, reach = np.arange(shape[axis]), reach_of(node)
    nearest = response(positions + 1).round().astype(np.int64)[:, None] - 1
    if reach == 0:
        return Taps(nearest, (nearest >= 0).astype(np.float32))
    pixels, period = nearest + np.arange(-reach, reach + 1), 2 * reach + 1
    stripes = np.stack([response(positions % period == n) for n in range(period)], axis=1)
    is_inside = (pixels >= 0) & (pixels < shape[axis])
    return Taps(pixels, np.take_along_axis(stripes, pixels % period, axis=1) * is_inside)


LOWERERS = {
    "reshape": CpuLowerer(takes_types, _reshape, Tiles.RESHAPES),
    "transpose": CpuLowerer(_takes_transpose, _transpose, Tiles.TRANSPOSES),
    **dict.fromkeys(MOVES, CpuLowerer(takes_move, _move, Tiles.MOVES)),
}
