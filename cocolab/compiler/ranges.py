"""The range of each layer's input, and how a graph of any shape finds its own among them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cocolab.compiler.flags import Flags
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.operators import WEIGHTED, suits_a_kernel
from cocolab.storage.integers import Levels


class Site(NamedTuple):
    """A layer with its weight. Nodes are named anew for each shape, but these stay.

    If a rewrite moves a factor from the input into the weight, the old range no longer applies,
    and the magnitude no longer matches.
    """

    layer: str
    magnitude: float  # the sum of the weight's absolute values

    def matches(self, other: "Site") -> bool:
        is_alike = math.isclose(self.magnitude, other.magnitude, rel_tol=1e-6)
        return self.layer == other.layer and is_alike


class Range(NamedTuple):
    """For one call of a layer. It includes zero."""

    site: Site
    low: float
    high: float
    shifts: tuple[float, ...]  # for each filter, the mean output that rounding its weights took

    @property
    def levels(self) -> Levels:
        return Levels.spanning(self.low, self.high)


@dataclass(frozen=True, kw_only=True)
class Calibrated(Flags):
    """The flags of an int8 network, with what its data showed."""

    ranges: tuple[Range, ...]


def with_ranges(flags: Flags, ranges: tuple[Range, ...]) -> Flags:
    return Calibrated(**flags.by_name, ranges=ranges) if flags.precision == "int8" else flags


def ranges_in(flags: Flags) -> tuple[Range, ...]:
    return flags.ranges if isinstance(flags, Calibrated) else ()


def calls_by_site(graph: Graph) -> dict[Site, list[Node]]:
    calls: dict[Site, list[Node]] = {}
    for node in graph.nodes:
        weight = graph.constants.get(node.inputs[1]) if node.op in WEIGHTED else None
        if weight is not None and suits_a_kernel(TensorType.of(weight)):
            magnitude = torch.linalg.vector_norm(weight, 1, dtype=torch.float64).item()
            if math.isfinite(magnitude):
                calls.setdefault(Site(node.layer, magnitude), []).append(node)
    return calls


def ranges_by_node(graph: Graph, flags: Flags) -> dict[str, Range]:
    """A layer that calibration never reached, or only with zeros, has none and stays in float32."""
    found, ranges = dict[str, Range](), ranges_in(flags)
    for site, nodes in calls_by_site(graph).items() if ranges else ():
        filters = graph.types[nodes[0].inputs[1]].shape[0]
        own = [each for each in ranges if site.matches(each.site) and len(each.shifts) == filters]
        if own and len(own) != len(nodes):  # so no call is known by its turn
            low, high = min(each.low for each in own), max(each.high for each in own)
            own = [Range(site, low, high, (0.0,) * filters)] * len(nodes)
        found.update(zip((node.name for node in nodes), own, strict=False))
    return {name: own for name, own in found.items() if own.low < own.high}
