"""Lowers running sums, argmax and argmin, and reductions to integers or truths."""

import torch

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering
from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict, carries_types, require
from cocolab.graph import Graph, Node
from cocolab.kernels.integers import INTEGERS_BELOW
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.scan import RUNNING, scan_step


def _takes_scan(graph: Graph, flags: Flags, node: Node) -> Verdict:
    given, made = (graph.types[name].dtype for name in (node.inputs[0], node.name))
    if "sum" in node.attrs["kind"]:
        is_wide = made in (torch.int32, torch.int64) and given != torch.float32
        fits = require(is_wide or made == torch.float32, "it narrows its terms")
    else:
        fits = require(node.attrs["sides"][1] <= INTEGERS_BELOW, "it has over 2**24 positions")
    return carries_types(graph, flags, node) and fits


def _scan(cpu: CpuLowering, node: Node) -> str:
    program, x, kind, sides = cpu.program, node.inputs[0], node.attrs["kind"], node.attrs["sides"]
    layout = program.layout_of(x)
    is_over_channels = layout.shape == cpu.shape(x) and sides[:2] == layout.shape[:2]
    # A sum is checked, and what lies beyond the picture would sound an alarm.
    if in_tiles := kind not in (*RUNNING, "sum") and is_over_channels and program.is_tiled(x):
        source, result = program.stored(x, layout), Stored.new(layout.with_channels(1))
        sides = layout.slices, sides[1], layout.channel_stride
    else:
        source, result = program.plain(x), program.new(node.name)
    step = scan_step(
        kind,
        (source.place(), result.place()),
        sides,
        cpu.lanes,
        cpu.threads,
        backwards=node.attrs["backwards"],
        is_whole=cpu.graph.types[node.name].dtype != torch.float32,
    )
    program.append(step)
    if in_tiles:
        plain = program.converted(result, Layout.plain(result.layout.shape))
        program.define(node.name, Stored(plain.buffer, Layout.plain(cpu.shape(node.name))))
    cpu.watch_for_nan(node)
    return "scan"


LOWERERS = {"scan": CpuLowerer(_takes_scan, _scan)}
