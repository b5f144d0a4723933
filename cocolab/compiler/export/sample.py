"""An input, and torch's answer to it, with which the example program checks itself."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cocolab.compiler.backend import Build
from cocolab.compiler.calibration.comparison import as_in_int8, on_levels
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import InputRange, Range, Ranges, ranges_by_node
from cocolab.compiler.stages import optimise
from cocolab.errors import InputError
from cocolab.graph import Graph, Node
from cocolab.graph.interpreter import outputs_of
from cocolab.graph.operators import run_checked, weighted_inputs
from cocolab.measure.agreement import TOLERANCE, relative_error

# In int8, a last bit now and then tips an activation to the next level, and later layers follow.
_LEAST_IN_INT8, _MOST_IN_INT8 = 0.05, 0.5
_LAST_BITS, _TRIALS, _LEEWAY = 1e-6, 2, 2


def sample_inputs(bound: Graph, build: Build, ranges: Ranges) -> dict[str, Tensor]:
    """Floats in int8's range or else from 0 to 1, and indices that every embedding has."""
    generator, inputs = torch.Generator().manual_seed(0), {}
    for source, kind in zip(build.graph.inputs, build.graph.input_types, strict=True):
        limits = _sides_picked_by(build.graph, source.name)
        if kind.dtype == torch.float32:
            values = torch.rand(kind.shape, generator=generator, dtype=kind.dtype)
            if seen := dict(ranges.inputs).get(source.name):
                values = _within(seen, values)
        else:
            usual = 256 if kind.dtype == torch.uint8 else 2
            values = torch.randint(min(limits, default=usual), kind.shape, generator=generator)
        inputs[source.name] = values.to(kind.dtype)
    integers = {name: x for name, x in inputs.items() if x.dtype in (torch.int32, torch.int64)}
    if integers and not _takes(bound, inputs):  # it may divide by them, or count from 1
        return inputs | {name: torch.ones_like(x) for name, x in integers.items()}
    return inputs


def _takes(graph: Graph, inputs: dict[str, Tensor]) -> bool:
    try:
        outputs_of(graph, inputs, run_checked)
    except InputError:
        return False
    return True


def _sides_picked_by(graph: Graph, name: str) -> list[int]:
    """List the sides of the axes that a value indexes."""
    lookups = [(node.inputs, node.attrs["lookup"]) for node in graph.nodes if node.op == "gather"]
    return [
        graph.types[inputs[lookup.data]].shape[pick.axis]
        for inputs, lookup in lookups
        for pick in lookup.picks
        if inputs[pick.operand] == name
    ]


def _within(seen: InputRange, shares: Tensor) -> Tensor:
    """Map shares from 0 to 1 into the range that calibration saw.

    A mask's range may have no end, and zero then stands for that.
    """
    low, high = (torch.tensor(end).nan_to_num(0, 0, 0) for end in (seen.low, seen.high))
    if len(low) == 1 or shares.shape[seen.axis :][:1] != low.shape:
        return torch.lerp(low.min(), high.max(), shares)
    return torch.lerp(low, high, shares.movedim(seen.axis, -1)).movedim(-1, seen.axis)


def expected_outputs(
    bound: Graph, build: Build, flags: Flags, calibration: Ranges, inputs: dict[str, Tensor]
) -> tuple[list[Tensor], float]:
    """Compute the answer in torch, and how far from it a right one may be.

    From the graph before any rewrite; but int8 is defined on the layers that rewrites leave. How
    far a tipped level spreads depends on the network, so that is tried out.
    """
    if flags.precision != "int8":
        return _imitated(bound, build, calibration, inputs), TOLERANCE
    imitated = partial(_imitated, optimise(bound, flags, calibration), build, calibration, inputs)
    wanted, noise = imitated(), torch.Generator().manual_seed(0)
    pairs = (pair for _ in range(_TRIALS) for pair in zip(imitated(noise), wanted, strict=True))
    moved = [relative_error(x, y) for x, y in pairs if y.is_floating_point() and y.numel()]
    return wanted, min(max(_LEAST_IN_INT8, _LEEWAY * max(moved, default=0)), _MOST_IN_INT8)


@torch.no_grad()
def _imitated(
    graph: Graph,
    build: Build,
    calibration: Ranges,
    inputs: dict[str, Tensor],
    noise: torch.Generator | None = None,
) -> list[Tensor]:
    """Run the graph with the build's rounding. `noise` changes the last bits of what is rounded."""
    ranges = ranges_by_node(graph, calibration)
    rows = zip(build.graph.nodes, build.rows, strict=True)
    in_int8 = {node.name for node, row in rows if row.precision == "int8"}

    def run(node: Node, operands: list[Any]) -> Any:
        if levels := build.residual_levels.get(node.name):
            operands = [*operands[:-1], on_levels(operands[-1], levels)]
        if noise is not None and node.name in in_int8:
            x, *others = operands
            operands = [x * (1 + _LAST_BITS * torch.randn(x.shape, generator=noise)), *others]
        if node.name in ranges:
            operands = _calibrated(node, operands, ranges[node.name], node.name in in_int8)
        return run_checked(node, operands, graph.types[node.name])

    outputs = outputs_of(graph, inputs, run)
    return [outputs[name] for name in graph.output_names]


def _calibrated(node: Node, operands: list[Any], known: Range, is_int8: bool) -> list[Any]:
    """A layer's operands, with the bias corrected and the input rounded to its levels."""
    x, weight, bias, residual = weighted_inputs(node, operands)
    if is_int8 and node.op == "winograd2d":  # its weight keeps 16 bits
        x = on_levels(x, known.levels)
    elif is_int8:
        x, weight = as_in_int8(x, weight, known.levels)
    bias = torch.tensor(known.shifts, dtype=weight.dtype) + (0 if bias is None else bias)
    return [x, weight, bias] + ([] if residual is None else [residual])
