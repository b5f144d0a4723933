"""The range of each layer's input, and how a graph of any shape finds its own among them."""

import math
from typing import NamedTuple

import torch

from cocolab.compiler.passes.quantise.stated import stated_levels
from cocolab.compiler.passes.quantise.weights import RoundedWeights
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.operators import WEIGHTED, suits_a_kernel
from cocolab.storage.integers import Levels, exact_filters

_IN_THE_CACHE = 2**16  # weights


class Site(NamedTuple):
    """A layer with its weight. Nodes are named anew for each shape, but these stay.

    If a rewrite moves a factor from the input into the weight, the old range no longer applies,
    and the magnitude no longer matches.
    """

    layer: str
    magnitude: float  # the sum of the weight's absolute values

    def matches(self, other: "Site") -> bool:
        is_alike = math.isclose(self.magnitude, other.magnitude, rel_tol=1e-6)
        # A layer that is no module of its own is named by its node once it is legalised.
        is_unnamed = any(not each.layer or "~" in each.layer for each in (self, other))
        return is_alike and (self.layer == other.layer or is_unnamed)


class Range(NamedTuple):
    """For one call of a layer. It includes zero."""

    site: Site
    low: float
    high: float
    shifts: tuple[float, ...]  # for each filter, the mean output that rounding its weights took
    gains: tuple[float, ...] = ()  # for each channel, if the range is of a rescaled input
    is_too_coarse: bool = False  # so the call runs in float32
    serves_residuals: bool = False  # a residual sum may take the input as it is rounded

    @property
    def levels(self) -> Levels:
        return Levels.spanning(self.low, self.high, self.gains)


class InputRange(NamedTuple):
    """The least and the greatest value of an input: for each channel along `axis`, or for all."""

    axis: int
    low: tuple[float, ...]
    high: tuple[float, ...]


class Ranges(NamedTuple):
    """All that calibration learns."""

    layers: tuple[Range, ...] = ()
    inputs: tuple[tuple[str, InputRange], ...] = ()  # of floats, by name
    weights: RoundedWeights = {}  # noqa: RUF012 (it is never changed)
    made_up_except: frozenset[str] | None = None  # in a draft, all other layers get any range


NO_RANGES = Ranges()  # of a network that is not int8


def calls_by_site(graph: Graph) -> dict[Site, list[Node]]:
    calls: dict[Site, list[Node]] = {}
    for node in graph.nodes:
        weight = graph.constants.get(node.inputs[1]) if node.op in WEIGHTED else None
        if weight is not None and suits_a_kernel(TensorType.of(weight)):
            parts = weight.flatten().split(_IN_THE_CACHE)
            magnitude = sum(float(part.abs().sum(dtype=torch.float64)) for part in parts)
            if math.isfinite(magnitude):
                calls.setdefault(Site(node.layer, magnitude), []).append(node)
    return calls


def ranges_by_node(graph: Graph, calibration: Ranges) -> dict[str, Range]:
    """Find the range of each call: the one that the network states, or else calibration's.

    Stated levels serve a layer whose weights are codes, so that int8 changes nothing in it.
    """
    found, stated = _calibrated(graph, calibration), stated_levels(graph)
    for site, nodes in calls_by_site(graph).items() if stated else ():
        for node in (node for node in nodes if node.inputs[0] in stated):
            weight, known = graph.constants[node.inputs[1]].numpy(), found.get(node.name)
            # A draft's weights are yet to be rounded, and a Winograd layer's keep 16 bits.
            is_exempt = known and (
                calibration.made_up_except is not None or node.op == "winograd2d"
            )
            if is_exempt or exact_filters(weight, tuple(range(1, weight.ndim))):
                shifts = known.shifts if known else (0.0,) * len(weight)
                low, high = stated[node.inputs[0]].ends
                found[node.name] = Range(site, low, high, shifts, serves_residuals=True)
    return found


def _calibrated(graph: Graph, calibration: Ranges) -> dict[str, Range]:
    """Find calibration's range for each call, unless it met no data or only zeros."""
    if (spared := calibration.made_up_except) is not None:
        return {
            node.name: Range(
                site, 0, 1, (0.0,) * len(graph.constants[node.inputs[1]]), (), False, True
            )
            for site, nodes in calls_by_site(graph).items()
            for node in nodes
            if node.label not in spared
        }
    found, ranges = dict[str, Range](), calibration.layers
    for site, nodes in calls_by_site(graph).items() if ranges else ():
        filters, channels = graph.types[nodes[0].inputs[1]].shape[:2]
        channels *= nodes[0].attrs.get("groups", 1)
        own = [each for each in ranges if site.matches(each.site) and len(each.shifts) == filters]
        if any(len(each.gains) not in (0, channels) for each in own):
            continue
        if own and len(own) != len(nodes):  # so no call is known by its turn
            if any(each.gains != own[0].gains or each.is_too_coarse for each in own):
                continue
            low, high = min(each.low for each in own), max(each.high for each in own)
            own = [Range(site, low, high, (0.0,) * filters, own[0].gains)] * len(nodes)
        found.update(zip((node.name for node in nodes), own, strict=False))
    return {name: own for name, own in found.items() if own.low < own.high}
