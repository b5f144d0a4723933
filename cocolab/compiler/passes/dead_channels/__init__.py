"""Removes the filters, channels and branches that a network's zeros have made dead."""

import numpy as np

from cocolab.compiler.passes.dead_channels.branches import without_constant_branches
from cocolab.compiler.passes.dead_channels.choosing import channels_to_keep
from cocolab.compiler.passes.dead_channels.cutting import cut
from cocolab.compiler.passes.dead_channels.products import is_layer, weight_by_kernel
from cocolab.compiler.passes.dead_channels.tracking import Tracker
from cocolab.graph import Graph

__all__ = ["remove_dead_channels"]

# Nearly every filter or channel that is alive shows it in so many of its kernels.
_GLANCE = 32


def remove_dead_channels(graph: Graph) -> Graph:
    """Return a graph with narrower layers, or the very same one. Nothing may be fused yet."""
    weights = {n.name: weight_by_kernel(graph, n) for n in graph.nodes if is_layer(graph, n)}
    if not any(_has_empty_row(w) or _has_empty_row(w.swapaxes(0, 1)) for w in weights.values()):
        return graph
    empty = {name for name, w in weights.items() if not (w[:_GLANCE].any() or w.any())}
    graph = without_constant_branches(graph, empty)
    with np.errstate(all="ignore"):  # a level that is not finite counts as unknown
        tracker = Tracker(graph)
        kept = channels_to_keep(tracker)
        return graph if kept.all() else cut(graph, tracker, kept)


def _has_empty_row(weight: np.ndarray) -> bool:
    suspects = ~weight[:, :_GLANCE].any(axis=(1, 2))
    return not weight[suspects].any(axis=(1, 2)).all()
