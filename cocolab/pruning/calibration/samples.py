"""Decides how much of the data calibration can afford, and cuts it into batches of one size."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.batches import batches, pooled
from cocolab.calibration_data import at_size, failure_on
from cocolab.errors import InputError
from cocolab.graph import Graph, TensorType, capture
from cocolab.support.copying import true_copy
from cocolab.support.progress import track
from cocolab.support.torch_private import pytree

# By default, as many samples as one pass of this many FLOPs covers, within these bounds.
PASS_FLOPS = 1.2e12
FEWEST_SAMPLES, MOST_SAMPLES = 256, 2048
LARGEST_BATCH, BATCH_BYTES = 128, 64 * 2**20
BACKWARD_BYTES = 2**29
NOT_FINITE = "The data holds NaN or infinity. Calibrate on finite inputs."


def single_precision_graph(model: nn.Module, example: Tensor) -> Graph:
    """Traces the network in float32, whatever its own type."""
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        model = true_copy(model).float()
    return capture(model, example.float() if example.is_floating_point() else example)


def draw(
    data: Any,
    model: nn.Module,
    graph: Graph,
    fitted: Collection[str],
    *,
    samples: int | None,
    memory: int,
    parts: int = 1,
) -> tuple[Graph, list[Tensor]]:
    """Reads samples into at least `parts` batches, and binds the model's graph to their size."""
    if samples is None:
        affordable = min(max(int(PASS_FLOPS / max(1, graph.flops)), FEWEST_SAMPLES), MOST_SAMPLES)
        samples = max(1, min(affordable, memory // _held_bytes(graph, fitted)))
    inputs = _read(data, model, graph, samples)
    largest = max(_size_in_bytes(graph, node.name) for node in graph.nodes)
    return _cut(inputs, graph, min(LARGEST_BATCH, BATCH_BYTES // largest, len(inputs) // parts))


def in_small_batches(graph: Graph, inputs: Sequence[Tensor]) -> tuple[Graph, Sequence[Tensor]]:
    """Cuts the batches further for a pass backwards, which holds every value of the network."""
    size, whole = len(inputs[0]), sum(_size_in_bytes(graph, node.name) for node in graph.nodes)
    fitting = (
        n for n in range(1, size + 1) if size % n == 0 and whole * n <= BACKWARD_BYTES * size
    )
    if (small := max(fitting, default=1)) < size:
        with suppress(InputError):
            bound = graph.bind_to(inputs[0][:small])
            if [node.name for node in bound.nodes] == [node.name for node in graph.nodes]:
                return bound, [part for batch in inputs for part in batch.split(small)]
    return graph, inputs


def _read(data: Any, model: nn.Module, graph: Graph, samples: int) -> Tensor:
    """Reads samples at the graph's size. One of another size must be such as the network takes."""
    kind, found = graph.input_types[0], []
    shape, tried = (1, *kind.shape[1:]), set[tuple[int, bool]]()
    read = batches(pooled(data, samples), 1, limit=samples)
    for sample, _ in track(read, "Reading samples", total=samples):
        if not sample.isfinite().all():
            raise InputError(NOT_FINITE)
        sides = enumerate(zip_longest(sample.shape, shape, fillvalue=0))
        # It is enough to try each axis once longer and once shorter.
        if changes := {(axis, own > usual) for axis, (own, usual) in sides if own != usual} - tried:
            _require_taken(model, sample, shape)
            tried |= changes
        found.append(at_size(sample.detach().cpu(), shape))
    return torch.cat(found).to(kind.dtype)


def _require_taken(model: nn.Module, sample: Tensor, shape: Sequence[int]) -> None:
    is_alike = sample.ndim == len(shape) and sample.numel()
    if cause := failure_on(model, sample) if is_alike else "it has other axes, or is empty":
        raise InputError(
            f"The samples differ in shape, {tuple(shape[1:])} and {tuple(sample.shape[1:])}, and "
            f"the network cannot run on the second: {cause}. Bring them to one size."
        )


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


def _held_bytes(graph: Graph, fitted: Collection[str]) -> int:
    """The most memory that two forward passes hold, one before and one after a fitted node."""
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    readers.update(graph.output_names)
    live = {source.name: _size_in_bytes(graph, source.name) for source in graph.inputs}
    most = 1
    for node in graph.nodes:
        before = sum(live.values())
        live[node.name] = _size_in_bytes(graph, node.name)
        readers.subtract(node.inputs)
        live = {name: size for name, size in live.items() if readers[name]}
        if node.name in fitted:
            most = max(most, before + sum(live.values()))
    return most


def _size_in_bytes(graph: Graph, name: str) -> int:
    parts = pytree.tree_leaves(graph.types[name])
    return sum(part.nbytes for part in parts if isinstance(part, TensorType))
