"""Decides which convolutions run in int8, and which tensors between them are held as codes."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from cocolab.compiler.passes.quantise.ranges import Range
from cocolab.graph import Graph, Node
from cocolab.graph.node import Body
from cocolab.graph.operators import weighted_inputs
from cocolab.kernels.codes import Coding
from cocolab.kernels.dot_product import Dot
from cocolab.storage import Storage
from cocolab.storage.integers import LARGEST_ACTIVATION, LARGEST_WEIGHT, Levels

_LONGEST_FILTER = (2**31 - 1) // (LARGEST_ACTIVATION * LARGEST_WEIGHT)  # or a sum might overflow
_WIDEST_WORD = 4  # channels, on any target


class Codings(NamedTuple):
    """How tensors are read and written. Whatever is not listed is float32."""

    inputs: dict[str, Coding]  # by layer
    residuals: dict[str, Coding]  # by the layer that adds it
    results: dict[str, Coding]  # by value, if nobody reads it as anything else

    def body_of(self, loop: Node) -> Body:
        """A loop's body, less a last rounding that the codes of its result will do anyway."""
        body, coding = loop.attrs["body"], self.results.get(loop.name)
        *others, last = body.nodes
        if others and coding and last.op == "quantise" and coding.levels == Levels(**last.attrs):
            return Body(body.inputs, tuple(others), last.inputs)
        return body


def runs_in_int8(storage: Storage, known: Range | None) -> bool:
    """Whether a layer runs in int8. It shows in the answer, so no batch or target has a say."""
    if known is None or known.is_too_coarse:
        return False
    return math.prod(storage.shape[1:]) <= _LONGEST_FILTER and np.isfinite(storage.weight).all()


def codings_in(
    graph: Graph,
    convolutions: Mapping[str, Storage],
    pools: Collection[str],
    ranges: Mapping[str, Range],
    dot: Dot,
) -> Codings:
    """The codings among these convolutions and max pools, which are the ones that run on tiles."""
    found, readers = Codings({}, {}, {}), graph.readers()
    served: dict[str, Coding] = {}
    for node in graph.nodes:
        storage = convolutions.get(node.name)
        if storage and runs_in_int8(storage, ranges.get(node.name)):
            known, groups = ranges[node.name], node.attrs.get("groups", 1)
            coding = found.inputs[node.name] = Coding.of(dot, known.levels, storage.shape, groups)
            if known.serves_residuals and groups == 1 and _is_always_on_tiles(graph, node):
                served.setdefault(node.inputs[0], coding)
    for node in (node for node in graph.nodes if node.name in convolutions):
        residual, groups = weighted_inputs(node, node.inputs)[3], node.attrs.get("groups", 1)
        filters, channels = convolutions[node.name].shape[:2]
        has_whole_words = 1 in (groups, channels) or filters // groups % _WIDEST_WORD == 0
        if residual in served and has_whole_words and _is_always_on_tiles(graph, node):
            found.residuals[node.name] = served[residual]

    def wanted_by(reader: Node, name: str) -> set[Coding | None]:
        # The largest code is the code of the largest value, and codes need no more rounding.
        if reader.name in pools or reader.op == "quantise":
            return {found.results.get(reader.name)}
        if reader.name not in convolutions:
            return {None}
        x, _, _, residual = weighted_inputs(reader, reader.inputs)
        uses = (x, found.inputs), (residual, found.residuals)
        return {codings.get(reader.name) for source, codings in uses if source == name}

    for node in reversed(graph.nodes) if found.inputs else ():
        wanted = {each for reader in readers[node.name] for each in wanted_by(reader, node.name)}
        shared = wanted.pop() if len(wanted) == 1 else None
        if shared and node.op == "quantise" and shared.levels != Levels(**node.attrs):
            continue
        if shared and shared.is_in_order and node.name not in graph.output_names:
            found.results[node.name] = shared
    return found


def _is_always_on_tiles(graph: Graph, node: Node) -> bool:
    """Whether a convolution stays one at any batch, length and target.

    A matrix product takes its residual as floats, so a layer that may become one always does.
    """
    return node.attrs.get("spelled") != "linear" and graph.types[node.inputs[0]].shape[2:] != (1, 1)
