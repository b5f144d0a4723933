"""Checks whether a node is within what the kernels can take, and says why not.

These checks hold for both back ends. Joined with `and`, they give the first refusal.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from cocolab.compiler.flags import Flags
from cocolab.compiler.formulas import fits_a_loop, fits_in_floats
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.operators import weighted_inputs, windows_of
from cocolab.graph.operators.elementwise import INTEGERS
from cocolab.graph.operators.reductions import sliding_of

# Past these a patch would not stay in the cache, or a pool's unrolled code would be huge.
LARGEST_WINDOW, LARGEST_POOL = 1024, 256
# Past these the tiles and their tables would be mostly gaps.
LARGEST_STRIDE, LARGEST_GAP = 32, 1024
# Past these a depthwise layer's unrolled code would be huge, or a grouped one's steps too many.
LARGEST_DEPTHWISE, MOST_GROUPS = 256, 256
MOST_WEIGHTS = 2**31 - 1

ROUNDS_DIFFERENTLY = "its kernel would round differently, which fast_math=False forbids"
_LARGE_INTEGER = "a constant holds an integer of 2**24 or more, which a float cannot"


@dataclass(frozen=True)
class Refusal:
    """A no, with the reason that `explain()` shows."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


Verdict = Literal[True] | Refusal


def require(condition: object, otherwise: str) -> Verdict:
    return True if condition else Refusal(otherwise)


def always(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """For an operator that the passes make only where its kernel can take it."""
    return True


def takes_types(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """Whether the inputs and the result are all float32 tensors of known sizes."""
    return _are_floats(graph, *node.inputs, node.name)


def takes_with_fast_math(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """As `takes_types`, for a kernel that adds up in another order than torch."""
    return takes_types(graph, flags, node) and require(flags.fast_math, ROUNDS_DIFFERENTLY)


def carries_types(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """As `takes_types`, for a kernel that also takes integers and truths, as whole floats."""
    unfit = [name for name in (*node.inputs, node.name) if not fits_in_floats(graph, name)]
    known = [graph.constants[name] for name in unfit if name in graph.constants]
    is_large = any(x.dtype in INTEGERS and x.numel() for x in known)
    return require(not is_large, _LARGE_INTEGER) and _are_floats(graph, *unfit)


def takes_linear(graph: Graph, flags: Flags, node: Node) -> Verdict:
    _, weight, bias, _ = weighted_inputs(node, node.inputs)
    are_fixed = weight in graph.constants and (bias is None or bias in graph.constants)
    return (
        takes_types(graph, flags, node)
        and require(are_fixed, "its weight or its bias is computed at run time")
        and _at_most(graph.types[weight].size, MOST_WEIGHTS, "weights")
    )


def takes_convolution(graph: Graph, flags: Flags, node: Node) -> Verdict:
    if not (verdict := takes_linear(graph, flags, node) and _takes_window(node)):
        return verdict
    (_, channels, *window), groups = graph.types[node.inputs[1]].shape, node.attrs["groups"]
    if groups > 1 and channels == 1:
        return _at_most(math.prod(window), LARGEST_DEPTHWISE, "taps in a depthwise window")
    fits = _at_most(math.prod(window), LARGEST_WINDOW, "taps in a window")
    return fits and _at_most(groups, MOST_GROUPS, "groups")


def takes_average_pool(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return takes_types(graph, flags, node) and _takes_window(node)


def takes_max_pool(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return takes_average_pool(graph, flags, node) and _at_most(
        math.prod(window.taps for window in windows_of(node)), LARGEST_POOL, "taps in a pool"
    )


def is_small_pool(node: Node) -> bool:
    """Whether a pool's windows suit the kernel that works in tiles."""
    windows = sliding_of(node)
    return math.prod(window.taps for window in windows) <= LARGEST_POOL and all(
        w.stride <= LARGEST_STRIDE and max(w.before, w.after, w.dilation) <= LARGEST_GAP
        for w in windows
    )


def takes_batch_norm(graph: Graph, flags: Flags, node: Node) -> Verdict:
    are_fixed = all(name in graph.constants for name in node.inputs[1:])
    return (
        takes_types(graph, flags, node)
        and require(are_fixed, "its statistics or its weights are computed at run time")
        and require(flags.fast_math, ROUNDS_DIFFERENTLY)  # it is one multiply-add
    )


def takes_group_norm(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return require(flags.fast_math, ROUNDS_DIFFERENTLY)


def takes_resample(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """For a resize or a pad that is known to make each plane from its own."""
    return require(flags.fast_math or not node.attrs.get("reach"), ROUNDS_DIFFERENTLY)  # it blends


def takes_loop_part(graph: Graph, flags: Flags, node: Node) -> Verdict:
    """Whether an element-wise operator can be part of a loop."""
    if fits_a_loop(graph, node, fast_math=flags.fast_math):
        return True
    if fits_a_loop(graph, node, fast_math=True):
        return Refusal(ROUNDS_DIFFERENTLY)
    return carries_types(graph, flags, node) and Refusal("no loop takes it with these arguments")


def _are_floats(graph: Graph, *names: str) -> Verdict:
    for kind in (graph.types[name] for name in names):
        if not isinstance(kind, TensorType) or not kind.is_static:
            return Refusal("a shape is known only at run time")
        if not kind.size:
            return Refusal("a tensor is empty")
        if kind.dtype != torch.float32:
            return Refusal(f"its kernel takes float32, not {str(kind.dtype).split('.')[1]}")
    return True


def _takes_window(node: Node) -> Verdict:
    if "stride" not in node.attrs:  # an adaptive pool has none
        return True
    fits = _at_most(max(node.attrs["stride"]), LARGEST_STRIDE, "pixels of stride")
    return fits and takes_padding(node)


def takes_padding(node: Node) -> Verdict:
    gap = max(*node.attrs["padding"], *node.attrs.get("dilation", ()))
    return _at_most(gap, LARGEST_GAP, "pixels of padding or dilation")


def _at_most(count: int, limit: int, what: str) -> Verdict:
    return require(count <= limit, f"it has {count} {what}, and a kernel takes {limit} at most")
