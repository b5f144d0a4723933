"""Decides how much of the data calibration can afford, and cuts it into batches of one size."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.batches import batches, pooled
from cocolab.errors import InputError
from cocolab.graph import Graph, capture
from cocolab.pruning.calibration.on_graph.activations import held_bytes, size_in_bytes
from cocolab.support.copying import true_copy
from cocolab.support.progress import track

# By default, as many samples as one pass of this many FLOPs covers, within these bounds.
PASS_FLOPS = 1.2e12
FEWEST_SAMPLES, MOST_SAMPLES = 256, 2048
LARGEST_BATCH, BATCH_BYTES = 128, 64 * 2**20
NOT_FINITE = "The data holds NaN or infinity. Calibrate on finite inputs."


def single_precision_graph(model: nn.Module, example: Tensor) -> Graph:
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        model = true_copy(model).float()
    return capture(model, example.float() if example.is_floating_point() else example)


def draw(
    data: Any,
    graph: Graph,
    pauses: Collection[str],
    *,
    samples: int | None,
    memory: int,
    parts: int = 1,
) -> tuple[Graph, list[Tensor]]:
    """At least `parts` batches of inputs, and the graph, which had one sample, bound to them."""
    if samples is None:
        affordable = min(max(int(PASS_FLOPS / max(1, graph.flops)), FEWEST_SAMPLES), MOST_SAMPLES)
        samples = max(1, min(affordable, memory // held_bytes(graph, pauses)))
    inputs = _read(data, graph, samples)
    largest = max(size_in_bytes(graph, node.name) for node in graph.nodes)
    return _cut(inputs, graph, min(LARGEST_BATCH, BATCH_BYTES // largest, len(inputs) // parts))


def _read(data: Any, graph: Graph, samples: int) -> Tensor:
    some = track(
        batches(pooled(data, samples), 32, limit=samples),
        "Reading samples",
        total=math.ceil(samples / 32),
    )
    inputs = torch.cat([batch.inputs.detach().cpu() for batch in some]).to(graph.inputs[0].dtype)
    if not inputs.isfinite().all():
        raise InputError(NOT_FINITE)
    return inputs


def _cut(inputs: Tensor, graph: Graph, largest: int) -> tuple[Graph, list[Tensor]]:
    count = math.ceil(len(inputs) / max(1, largest))
    size = math.ceil(len(inputs) / count)
    try:
        graph = graph.bind_to(inputs[:size])
    except InputError:  # the network takes one sample at a time
        count, size = len(inputs), 1
    # A graph has one batch size, so the last batch is filled up with the first samples again.
    order = torch.arange(count * size) % len(inputs)
    return graph, [inputs[some] for some in order.split(size)]
