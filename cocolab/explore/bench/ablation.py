"""What each of the compiler's optimisations gains: they are switched on one after another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cocolab.compiler import Compiled, compile
from cocolab.kernels.convolution.direct_steps import narrow_tiles
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.convolution.scheduling import input_loads
from cocolab.kernels.convolution.winograd import Winograd
from cocolab.kernels.convolution.winograd_transforms import SQUARE
from cocolab.kernels.kernel import ceil_div
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import Timing, race
from cocolab.tuning.records import without_records

# Naming a storage keeps its own kernel, where the compiler might otherwise choose another.
STEPS: dict[str, dict[str, Any]] = {
    "nothing": {"storage": "fkw", "reorder": False, "reuse_loads": False},
    "+ reorder": {"storage": "fkw", "reuse_loads": False},
    "+ load elimination": {"storage": "fkw"},
    "+ choice of kernel": {},
}
BESIDE: dict[str, dict[str, Any]] = {"CSR": {"storage": "csr"}, "dense": {"storage": "dense"}}


class Work(NamedTuple):
    """What inner loops do, in vectors."""

    loads: float  # of input
    multiply_adds: float


@dataclass(frozen=True)
class Rung:
    name: str
    timing: Timing
    work: Work
    error: float  # beside torch's answer, as a share of its largest value


def ablate(
    model: nn.Module, example: Tensor, *, tune: float, rounds: int, flags: Mapping[str, Any]
) -> list[Rung]:
    tuned = {f"+ tuning, {tune:g} s": {"tune": tune}} if tune else {}
    networks, errors = checked_rows(model, example, STEPS | tuned | BESIDE, flags)
    timings = race({name: partial(fast, example) for name, fast in networks.items()}, rounds)
    return [Rung(name, timings[name], work_of(networks[name]), errors[name]) for name in networks]


def checked_rows(
    model: nn.Module, example: Tensor, rows: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[dict[str, Compiled], dict[str, float]]:
    """The network under each row's own flags, and each one's error beside torch."""
    with without_records():  # or the untuned rows would take up the schedules of earlier tuning
        networks = {name: compile(model, example, **flags, **own) for name, own in rows.items()}
    with torch.no_grad():
        wanted = model(example.clone())
    answers = {name: network(example) for name, network in networks.items()}
    return networks, {
        name: check_answer(f"cocolab ({name})", answers[name], wanted) for name in rows
    }


def work_of(network: Compiled) -> Work:
    """For one slice of the batch. Depthwise layers have no entries, and are not counted."""
    layers = [layer for layer in network.layers if layer.schedule and not layer.is_depthwise]
    each = [layer_work(layer) for layer in layers]
    return Work(sum(work.loads for work in each), sum(work.multiply_adds for work in each))


def layer_work(layer: Layer) -> Work:
    schedule = layer.schedule
    assert schedule is not None
    if schedule.method == "winograd":  # each transformed input serves a group of filters
        squares = math.prod(ceil_div(side, SQUARE) for side in layer.tile)
        squares = ceil_div(squares, schedule.cols) * schedule.cols
        groups = ceil_div(layer.weight[0], schedule.filters)
        kernel = Winograd.for_layer(layer, schedule)
        loads = kernel.places * squares * layer.weight[1] * kernel.stride**2 * groups
        return Work(loads, loads * schedule.filters)
    layer = layer.by_taps if schedule.method == "taps" else layer
    taps = len(layer.patterns[0]) if layer.patterns else 1
    entries = layer.kept / (taps * schedule.filters)
    down, across = map(ceil_div, layer.walked, (schedule.rows, schedule.cols))
    tiles = down * (across - narrow_tiles(layer, schedule) / schedule.cols)
    outputs = tiles * schedule.rows * schedule.cols
    return Work(tiles * entries * input_loads(layer, schedule), outputs * layer.kept)
