"""Compiles a network only to time it, with no calibration and no check of its answers."""

from collections.abc import Collection

from torch import Tensor

from cocolab.compiler.compiled import Compiled
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import Ranges
from cocolab.compiler.variants import Variants
from cocolab.graph import Graph
from cocolab.zoo import describe


def draft(graph: Graph, example: Tensor, flags: Flags, float32: Collection[str] = ()) -> Compiled:
    """Compile a captured graph. In int8, all layers but these get ranges that are made up."""
    traced = graph.general
    ranges = Ranges(made_up_except=frozenset(float32) if flags.precision == "int8" else None)
    variants = Variants([traced], flags, None, {traced.inputs[0].name: example}, ranges)
    return Compiled(variants, tuple(traced.types_in(example)), flags, describe(graph))
