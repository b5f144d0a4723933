"""Lowers moves, and the resizes and pads that work on each plane of a picture."""

from dataclasses import replace

import numpy as np
import torch

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.cpu.move_layouts import snug
from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict, carries_types, takes_resample
from cocolab.compiler.passes.moves.recognising import pieces_of
from cocolab.graph import Graph, Node
from cocolab.graph.operators import run_checked
from cocolab.graph.windows import Window
from cocolab.kernels.layout import Layout, layouts_for_window
from cocolab.kernels.operators.resampling import Taps, resample_step


def _takes_move(graph: Graph, flags: Flags, node: Node) -> Verdict:
    sources = tuple(piece.source for piece in pieces_of(node))
    return carries_types(graph, flags, replace(node, inputs=sources))


def _move(cpu: CpuLowering, node: Node) -> str:
    return "view" if cpu.program.define_moved(node.name, pieces_of(node)) else "move"


def _resample(cpu: CpuLowering, node: Node) -> str:
    program, x, shape = cpu.program, node.inputs[0], cpu.shape(node.name)
    reads = program.layout_of(x)
    if not program.is_tiled(x):
        like, _ = layouts_for_window(Layout.plain(shape), shape, (Window(), Window()), cpu.lanes)
        reads = snug(reads.shape, like.grid)
    source, result = program.stored(x, reads), program.new(node.name, snug(shape, reads.grid))
    down, across = (taps_of(cpu.graph, node, axis) for axis in (2, 3))
    program.append(resample_step(down, across, source, result, cpu.threads))
    return "move"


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

    positions, reach = np.arange(shape[axis]), node.attrs.get("reach", 0)
    nearest = response(positions + 1).round().astype(np.int64)[:, None] - 1
    if reach == 0:
        return Taps(nearest, (nearest >= 0).astype(np.float32))
    pixels, period = nearest + np.arange(-reach, reach + 1), 2 * reach + 1
    stripes = np.stack([response(positions % period == n) for n in range(period)], axis=1)
    is_inside = (pixels >= 0) & (pixels < shape[axis])
    return Taps(pixels, np.take_along_axis(stripes, pixels % period, axis=1) * is_inside)


LOWERERS = {
    "move": CpuLowerer(_takes_move, _move, Tiles.KEEPS, is_cheap=True),
    "resample": CpuLowerer(takes_resample, _resample, Tiles.NEEDS),
}
