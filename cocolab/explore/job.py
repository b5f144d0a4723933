"""The main job: prune, compile, and measure the network before and after."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from cocolab.batches import batches
from cocolab.compiler import Compiled, compile
from cocolab.compiler.flags import Flags
from cocolab.explore.checked import checked, size_of
from cocolab.explore.rivals import Contender, Subject, on_torch
from cocolab.measure.quality import (
    Accuracy,
    Closeness,
    accuracy,
    closeness,
    labels_do_not_apply,
    run,
)
from cocolab.measure.timing import Timing, race
from cocolab.pruning import Recipe, prune
from cocolab.zoo import describe

ROUNDS = 7


@dataclass(frozen=True)
class Figures:
    """Of one network as compiled, for one sample."""

    accuracy: Accuracy | None
    flops: int
    bytes: int
    latency: Timing


@dataclass(frozen=True)
class Report:
    dense: Figures
    pruned: Figures
    dense_on_torch: Timing
    closeness: Closeness | None  # stands in for accuracy where no labels apply
    threads: int
    compiled: Compiled


def run_job(
    model: nn.Module,
    recipe: Recipe,
    data: Any,
    *,
    calibration: Any,
    pruning: Mapping[str, Any],
    flags: Mapping[str, Any],
) -> Report:
    """Both networks are scored through their compiled code. `pruning` is passed to `prune`."""
    threads = Flags.of(flags).threads
    example, label = next(batches(data, 1, limit=1))
    # The dense network first: data that does not suit it should fail before the long part.
    dense = checked(compile(model, example, **flags), model, example)
    if label is not None and labels_do_not_apply(run(dense, example, join=True), label):
        label = None
    sparse = prune(model, recipe, data=calibration, example=example, **pruning)
    pruned = checked(compile(sparse, example, **flags), sparse, example)

    scores = [None if label is None else accuracy(network, data) for network in (dense, pruned)]
    if scores[0] is not None and describe(model).trained is not False:
        scores[0].warn_if_near_chance()
    contenders: dict[str, Contender] = {
        "torch": on_torch(Subject(model, example), threads),
        "dense": partial(dense, example),
        "pruned": partial(pruned, example),
    }
    timings = race(contenders, ROUNDS)
    return Report(
        dense=_figures(dense, scores[0], timings["dense"]),
        pruned=_figures(pruned, scores[1], timings["pruned"]),
        dense_on_torch=timings["torch"],
        closeness=closeness(pruned, dense, data) if label is None else None,
        threads=threads,
        compiled=pruned,
    )


def _figures(network: Compiled, score: Accuracy | None, latency: Timing) -> Figures:
    return Figures(accuracy=score, latency=latency, **size_of(network))
