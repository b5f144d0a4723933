"""What an export and `fit` must agree on, for the times of one to mean anything to the other."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from cocolab.compiler.explain import Row
from cocolab.graph import Graph
from cocolab.graph.operators import WEIGHTED

TIMINGS_VERSION = 1


class Timed(NamedTuple):
    """A row of the table that the example program writes."""

    name: str
    kernel: str
    precision: str
    flops: int
    weight_bytes: int  # a kernel spends time on the zeros that it stores, which FLOPs leave out
    ms: float = 0

    @classmethod
    def of(cls, row: Row) -> "Timed":
        return cls(row.name, row.kernel, row.precision, row.flops, row.bytes - row.index_bytes)


def architecture_id(bound: Graph) -> str:
    """A digest of the layers' and inputs' shapes, which pruning and training do not change."""
    types = dict(bound.types)
    for key in (node.inputs[1] for node in bound.nodes if node.op == "winograd2d"):
        types[key] = replace(types[key], shape=(*types[key].shape[:2], 3, 3))  # as it was
    layers = [
        [str(types[name]) for name in (node.name, node.inputs[1])]
        for node in bound.nodes
        if node.op in WEIGHTED
    ]
    matrices = {tuple(types[key].shape) for key, each in bound.constants.items() if each.ndim > 1}
    facts = [list(map(str, bound.input_types)), layers, sorted(matrices)]
    # The letters keep a spreadsheet from taking it for a number.
    return f"net-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
