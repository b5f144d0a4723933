"""Compiles a network only to time it, with no calibration and no check of its answers."""

from collections.abc import Collection

from torch import Tensor

from cocolab.compiler.calibration.samples import input_ranges
from cocolab.compiler.compiled import Compiled
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import Ranges
from cocolab.compiler.variants import Variants
from cocolab.graph import Graph
from cocolab.zoo import describe


def draft(graph: Graph, example: Tensor, flags: Flags, float32: Collection[str] = ()) -> Compiled:
    """Compile a captured graph. In int8, all layers but these get ranges that are made up."""
    traced, ranges = graph.general, Ranges()
    inputs = {traced.inputs[0].name: example}
    if flags.precision == "int8":  # the input's range is checked in each call, which takes time
        ranges = Ranges(inputs=tuple(input_ranges([inputs])), made_up_except=frozenset(float32))
    variants = Variants([traced], flags, None, inputs, ranges)
    return Compiled(variants, tuple(traced.types_in(example)), flags, describe(graph))
