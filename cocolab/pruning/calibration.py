"""Pruning by calibration: refit each layer, in order, to give what the dense layer gave.

A layer's input comes from the network as pruned so far and its target from the dense network,
so it also mends the errors before it. No labels and no back-propagation are needed.
"""

import copy
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph import Graph, capture
from cocolab.options import whole_number
from cocolab.progress import track
from cocolab.pruning.advice import warn
from cocolab.pruning.jobs import Job
from cocolab.pruning.least_squares import bytes_to_fit, fit
from cocolab.pruning.magnitude import by_magnitude
from cocolab.pruning.moments import moments
from cocolab.pruning.samples import draw
from cocolab.pruning.sites import Site, only_use, site_of
from cocolab.pruning.stream import Stream, sources

# A fit looks at this many output positions for each weight of a filter, if there are so many.
ROWS_PER_UNKNOWN = 16
LEAST_ROWS = 20_000


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The settings of the method."""

    samples: int | None = None  # None chooses by the network's size
    rounds: int = 8  # of ADMM, for each layer
    memory: int = 2 * 2**30  # bytes for activations, and as many again for one layer's fit
    graph: Graph | None = None  # of the dense network, for callers who prune it many times

    def __post_init__(self) -> None:
        if self.samples is not None:
            whole_number("samples", self.samples, 1, sys.maxsize)
        whole_number("rounds", self.rounds, 1, sys.maxsize)
        whole_number("memory", self.memory, 1, sys.maxsize)


def calibrate(
    model: nn.Module, jobs: Sequence[Job], data: Any, example: Tensor, settings: Calibration
) -> None:
    """Prune `model` in place. `example` is a batch of one sample of the data."""
    if not jobs:
        return
    for job in jobs:  # an impossible recipe should fail now, not minutes from now
        job.mask(job.layer.weight, job.layer.weight.float().square())
    try:
        graph = settings.graph or _single_precision_graph(model, example)
    except InputError as error:
        warn(f"No layer can be calibrated, so all are pruned by magnitude. {error}")
        by_magnitude(jobs)
        return

    uses = {job: only_use(graph, job.layer.keys) for job in jobs}
    unusual = [job for job in jobs if not uses[job]]
    too_wide = [
        job for job in jobs if uses[job] and bytes_to_fit(job.layer.weight) > settings.memory
    ]
    _fall_back(unusual, "Calibration fits 2-D convolutions and linear layers that run only once.")
    _fall_back(too_wide, "Their filters are too long to fit. Raise memory= to calibrate them.")

    fitted = {node.name: job for job, node in uses.items() if node and job not in too_wide}
    if fitted:
        graph, inputs = draw(data, graph, fitted, samples=settings.samples, memory=settings.memory)
        dense = Stream.start(graph, inputs)
        del inputs  # the stream frees them as it goes
        _fit_in_order(model, graph, dense, fitted, unusual + too_wide, settings.rounds)


def _fall_back(jobs: Sequence[Job], reason: str) -> None:
    if jobs:
        by_magnitude(jobs)
        warn(f"Pruned by magnitude: {', '.join(job.layer.name for job in jobs)}. {reason}")


def _single_precision_graph(model: nn.Module, example: Tensor) -> Graph:
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        model = copy.deepcopy(model).float()
    return capture(model, example.float() if example.is_floating_point() else example)


def _fit_in_order(
    model: nn.Module,
    graph: Graph,
    dense: Stream,
    jobs: dict[str, Job],
    already_pruned: Sequence[Job],
    rounds: int,
) -> None:
    """Fit the job of each named node, in the order of execution."""
    state = model.state_dict(keep_vars=True)
    private = _read_once(graph, state)
    nodes = [node for node in graph.nodes if node.name in jobs]
    changed = {key: job.layer.weight.float() for job in already_pruned for key in job.layer.keys}

    if sources(graph.nodes, nodes[0].inputs[0]).isdisjoint(changed):
        dense.get(nodes[0].inputs[0])  # up to here the two networks are one
    pruned = dense.fork()
    pruned.constants |= changed

    for done, node in enumerate(track(nodes, "Calibrating"), start=1):
        job = jobs[node.name]
        site = site_of(graph, node, private, [later.name for later in nodes[done:]])
        try:
            found = _fit_layer(site, job, dense, pruned, rounds)
        except (torch.linalg.LinAlgError, FloatingPointError):
            _fall_back([job], "Its inputs are too large, or not finite. Normalise the data.")
            found = {node.inputs[1]: job.layer.weight}
        for key, values in found.items():
            state[key].copy_(values)
            pruned.constants[key] = torch.empty_like(dense.constants[key]).copy_(values)


def _fit_layer(
    site: Site, job: Job, dense: Stream, pruned: Stream, rounds: int
) -> dict[str, Tensor]:
    """New values for the layer's weight and, if it has one, its offset."""
    source, key, *bias = site.node.inputs
    weight = dense.constants[key]
    gain = site.gain(dense.constants)
    # The floor ranks the filters that BatchNorm silences, and saves dividing by zero.
    importance = gain.square() + (1e-4 * gain.square().mean() if gain.any() else 1)

    targets = [site.as_pictures(batch) for batch in dense.get(site.node.name)]
    if site.shortcut:
        pairs = zip(targets, dense.get(site.shortcut), pruned.get(site.shortcut), strict=True)
        undo_gain = (gain / importance)[:, None, None]
        targets = [site.as_pictures(a - b).mul_(undo_gain).add_(y) for y, a, b in pairs]
    inputs = [site.as_pictures(batch) for batch in pruned.get(source)]
    rows = max(LEAST_ROWS, ROWS_PER_UNKNOWN * weight[0].numel())
    sums = moments(inputs, targets, site.window(weight), rows)
    if bias:
        sums = sums.with_targets_less(dense.constants[bias[0]])

    present = weight != 0  # a weight that was pruned before stays so
    worth = present * importance.reshape(-1, *[1] * (weight.ndim - 1))

    def choose(candidate: Tensor, effects: Tensor) -> Tensor:
        if not effects.sum().isfinite():
            raise FloatingPointError
        return job.mask(candidate, effects * worth) & present

    centred = site.offset is not None
    new, constant = fit(
        sums, weight, choose, rounds=rounds, centred=centred, rectified=site.rectified
    )
    if site.offset is None:
        return {key: new}
    sign = 1 if site.offset in bias else -1  # BatchNorm subtracts its mean
    return {key: new, site.offset: dense.constants[site.offset] + sign * constant}


def _read_once(graph: Graph, state: dict[str, Tensor]) -> set[str]:
    """The keys of the tensors that can change with no effect on any other node."""
    readers = graph.readers()
    times = Counter[int]()
    for key, tensor in state.items():
        times[id(tensor)] += len(readers[key]) + graph.output_names.count(key)
    return {key for key, tensor in state.items() if times[id(tensor)] == 1}
