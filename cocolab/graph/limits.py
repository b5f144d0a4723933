"""How much memory a file may ask for, so that a few bytes of it cannot exhaust the machine."""

import math
from typing import Any

from cocolab.errors import InputError
from cocolab.graph.dataflow import Dataflow
from cocolab.graph.folding import fixed_names, leading_to_weights
from cocolab.graph.node import TensorType, leaves_of
from cocolab.graph.sizes import Dim

LARGEST_TENSOR_BYTES = 2**33  # for one sample
# Weights may be computed, from codes of 8 bits or as zeros, but not at any size.
MOST_COMPUTED_BYTES, MOST_GROWTH = 2**31, 8


def refuse_huge_tensor(name: str, kind: Any, room: int = LARGEST_TENSOR_BYTES) -> None:
    if least_bytes(kind) > room:
        raise InputError(
            f"{name.lstrip('%')!r} would be {kind}, which takes {least_bytes(kind) >> 30:,} GiB "
            f"or more, and the limit is {room >> 30} GiB. Export the network at a smaller size."
        )


def refuse_huge_graph(graph: Dataflow) -> None:
    """Refuse a bound graph with a tensor, or with computed weights, beyond the limits."""
    stored = sum(tensor.nbytes for tensor in graph.constants.values())
    fixed, weights = fixed_names(graph), leading_to_weights(graph)
    firsts = (kind.shape[0] for kind in graph.input_types if kind and kind.shape)
    samples = max([1, *(side for side in firsts if isinstance(side, int))])
    room, computed = max(LARGEST_TENSOR_BYTES, MOST_GROWTH * stored), 0
    for node in graph.nodes:
        kind = graph.types[node.name]
        refuse_huge_tensor(node.name, kind, room if node.name in fixed else room * samples)
        if node.name in weights:
            sources = [graph.types[name] for name in node.inputs]
            computed += max(0, least_bytes(kind) - least_bytes(sources))
    if computed > MOST_COMPUTED_BYTES + MOST_GROWTH * stored:
        raise InputError(
            f"The network computes {computed >> 30:,} GiB of weights that its file does not hold, "
            f"and the limit is {MOST_COMPUTED_BYTES >> 30} GiB. Export it with its weights."
        )


def least_bytes(kinds: Any) -> int:
    """Count the bytes of one type or of several, with each free dimension at 1."""
    return sum(
        math.prod(map(_least, kind.shape)) * kind.dtype.itemsize
        for kind in leaves_of([kinds], TensorType)
    )


def _least(side: Dim) -> int:
    if isinstance(side, int):
        return side
    return max(1, sum(times for _, times in side.terms)) if side.is_polynomial else 1
