"""What each of the compiler's optimisations gains: they are switched on one after another."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.compiler import Compiled, compile
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.convolution.method import Work
from cocolab.kernels.convolution.methods import METHODS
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


@dataclass(frozen=True)
class AblationRow:
    name: str
    timing: Timing
    work: Work
    error: float  # beside torch's answer, as a share of its largest value


def ablate(
    model: nn.Module, example: Tensor, *, tune: float, rounds: int, flags: Mapping[str, Any]
) -> list[AblationRow]:
    tuned = {f"+ tuning, {tune:g} s": {"tune": tune}} if tune else {}
    networks, errors = checked_rows(model, example, STEPS | tuned | BESIDE, flags)
    timings = race({name: partial(fast, example) for name, fast in networks.items()}, rounds)
    return [
        AblationRow(name, timings[name], work_of(networks[name]), errors[name]) for name in networks
    ]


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
    """What the convolutions' inner loops do, for one slice of the batch."""
    each = [layer_work(layer) for layer in network.layers if layer.schedule]
    return Work(sum(work.loads for work in each), sum(work.multiply_adds for work in each))


def layer_work(layer: Layer) -> Work:
    assert layer.schedule is not None
    return METHODS[layer.schedule.method].work(layer, layer.schedule)
