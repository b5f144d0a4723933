"""Estimates the damage that pruning each layer alone would do.

Each layer is really pruned and refitted at a few rates, the *probes*, and the damage is taken on
samples that the fit did not see. Other rates lie on lines through those.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.pruning.analysis.advice import warn
from cocolab.pruning.calibration.eager.fit import DataDependentFlow, Teacher, is_sequence_model
from cocolab.pruning.calibration.eager.gradients import (
    few_samples,
    influence_by_layer,
    weight_gradients,
)
from cocolab.pruning.calibration.method import Calibration
from cocolab.pruning.calibration.on_graph.activations import ForwardPass, run_quickly
from cocolab.pruning.calibration.on_graph.fit import GraphFit, only_use, read_once, site_of
from cocolab.pruning.calibration.on_graph.gradients import (
    by_filter,
    filter_influence,
    output_gradients,
)
from cocolab.pruning.calibration.samples import draw, single_precision_graph
from cocolab.pruning.inputs import Inputs, count_samples, example_from
from cocolab.pruning.jobs import Job
from cocolab.support.progress import track

ROUNDS = 4
PASS_FLOPS, FEWEST_SAMPLES, MOST_SAMPLES = 0.7e12, 128, 1024
USUAL_POWER = 1.4  # see `interpolated`
BY_WEIGHTS = "Sensitivity is judged from the weights, as it could not be measured."
_TINY = 1e-30
_TOO_LARGE = "The network's values are too large. Normalise the data."


class CannotMeasure(Exception):
    """Raised where the network is the obstacle. Bad data stays an error for the caller to mend."""


def damages(model: nn.Module, probes: Sequence[Job], data: Any) -> dict[Job, float]:
    """Gives the damage of each job that can be measured, or else judges all by their weights."""
    if data is not None and probes:
        try:
            return measured_damages(model, probes, data)
        except CannotMeasure as error:
            warn(f"{BY_WEIGHTS} {error}")
    return {job: _weight_lost(job) for job in probes}


@torch.no_grad()
def measured_damages(model: nn.Module, probes: Sequence[Job], data: Any) -> dict[Job, float]:
    """Gives the damage of each job that can be measured, for a plain model on the CPU."""
    try:
        return _measured(model, probes, data)
    except (DataDependentFlow, RuntimeError, FloatingPointError) as error:
        raise CannotMeasure(str(error) or _TOO_LARGE) from error


def _weight_lost(job: Job) -> float:
    energy = job.layer.energy()
    return float(energy[~job.mask_by_magnitude()].sum() / (energy.sum() + _TINY))


def _measured(model: nn.Module, probes: Sequence[Job], data: Any) -> dict[Job, float]:
    example = example_from(data)
    if isinstance(example, dict) or is_sequence_model([job.layer for job in probes], example):
        found = _eagerly(model, probes, data, example)
    else:
        found = _on_graph(model, probes, data, example)
    if not found:
        raise CannotMeasure("Calibration can fit none of the layers.")
    if not np.isfinite(list(found.values())).all():
        raise CannotMeasure(_TOO_LARGE)
    if max(found.values()) <= _TINY:
        raise CannotMeasure("Small changes to the layers do not move the network's answers.")
    return found


def _eagerly(
    model: nn.Module, probes: Sequence[Job], data: Any, example: Inputs
) -> dict[Job, float]:
    teacher, memory = Teacher(model, {job.layer for job in probes}, example), Calibration.memory
    layers = teacher.fittable
    if not layers:
        return {}
    inputs = teacher.draw(data, teacher.affordable(PASS_FLOPS, memory), parts=3)
    held_out, seen = _held_out_and_seen(inputs)
    influence = influence_by_layer(teacher.model, layers, seen)

    fits: dict[Job, dict[str, Tensor]] = {}
    with closing(teacher.problems(layers, seen)) as problems:
        for problem in track(problems, "Probing layers", total=len(layers)):
            for job in probes:
                if job.layer is problem.layer:
                    fits[job] = problem.changes(job, ROUNDS, influence.get(job.layer))

    totals, held_out = dict.fromkeys(fits, 0.0), few_samples(held_out, share=2)
    keys = list(dict.fromkeys(key for changes in fits.values() for key in changes))
    for found in weight_gradients(teacher.model, keys, held_out):
        for probe, changes in fits.items():
            weight, *bias = (change * found[key] for key, change in changes.items())
            effects = probe.layer.reoriented(weight).flatten(1).sum(dim=1) + sum(bias)
            totals[probe] += float(effects.square().sum()) / 2
    return {probe: total / sum(map(count_samples, held_out)) for probe, total in totals.items()}


def _held_out_and_seen(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    return inputs[::3], [x for n, x in enumerate(inputs) if n % 3] or inputs


def _on_graph(
    model: nn.Module, probes: Sequence[Job], data: Any, example: Tensor
) -> dict[Job, float]:
    try:
        graph = single_precision_graph(model, example)
    except InputError:  # it cannot be traced, but it can be run
        return _eagerly(model, probes, data, example)
    memory, uses = Calibration.memory, {j.layer: only_use(graph, j.layer.keys) for j in probes}
    layers = {n.name: k for k, n in uses.items() if n}
    if not layers:
        return {}
    samples = min(max(int(PASS_FLOPS / max(1, graph.flops)), FEWEST_SAMPLES), MOST_SAMPLES)
    graph, inputs = draw(data, model, graph, layers, samples=samples, memory=memory, parts=3)
    held_out, seen = _held_out_and_seen(inputs)
    nodes = [node for node in graph.nodes if node.name in layers]
    private = read_once(graph, model.state_dict(keep_vars=True))
    influence, forward = filter_influence(graph, nodes, seen[::3]), ForwardPass.start(graph, seen)

    fits: dict[Job, tuple[int, Tensor, Tensor]] = {}
    for number, node in enumerate(track(nodes, "Probing layers")):
        problem = GraphFit.gather(
            site_of(graph, node, private, ()), influence.get(node.name), forward
        )
        for job in probes:
            if job.layer is layers[node.name]:
                weight, constant = problem.solve(job, ROUNDS)
                fits[job] = number, weight - graph.constants[node.inputs[1]], constant
        del problem  # or its moments would still be held while the next layer's are gathered
    del forward

    totals = dict.fromkeys(fits, 0.0)
    for values, found in output_gradients(graph, nodes, held_out):
        for probe, (number, moved, constant) in fits.items():
            node = nodes[number]
            source, _, *bias = (values[name] for name in node.inputs)
            change = run_quickly(node, [source, moved, *map(torch.zeros_like, bias)])
            change = by_filter(node, change) + constant[:, None]
            # Errors add up across filters too: a channel that is lost moves them all as one.
            effects = (change * by_filter(node, found[number])).sum(dim=(1, 2))
            totals[probe] += float(effects.square().sum()) / 2
    return {probe: total / sum(map(len, held_out)) for probe, total in totals.items()}


def interpolated(shares: Sequence[float], known: Mapping[float, float]) -> np.ndarray:
    """Estimates the damage at these shares, all under 1, from that at the probed ones.

    Damage grows about as a power of the weights lost for each that is kept. But it jumps once the
    dead channels are gone, so between two probes it is taken to be at least a parabola.
    """

    def odds(shares: Sequence[float]) -> np.ndarray:
        return np.log(1 / np.array(shares) - 1)

    probed = sorted(known, reverse=True)
    x, wanted = odds(probed), odds(shares)
    # Pruning more never truly does less damage, whatever a noisy probe says.
    y = np.maximum.accumulate(np.log([known[share] + _TINY for share in probed])) + 1e-3 * x
    slope = max(1.0, (y[-1] - y[0]) / (x[-1] - x[0])) if len(x) > 1 else USUAL_POWER
    beyond = slope * (wanted - wanted.clip(x[0], x[-1]))
    parabola = np.interp(np.exp(wanted), np.exp(x), np.exp(y / 2), left=0, right=0) ** 2
    return np.maximum(np.exp(np.interp(wanted, x, y) + beyond), parabola)
