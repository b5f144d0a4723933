"""The main job: prune, compile, and measure the network before and after."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from cocolab.batches import first_sample
from cocolab.compiler import Compiled, compile
from cocolab.compiler.flags import Flags
from cocolab.explore.checked import checked, compiler_options, size_of
from cocolab.explore.rivals import Contender, Subject, on_torch
from cocolab.measure.perplexity import Perplexity
from cocolab.measure.quality import (
    Accuracy,
    Closeness,
    closeness,
    has_own_score,
    own_score,
)
from cocolab.measure.timing import Timing, race
from cocolab.pruning import Recipe, prune
from cocolab.zoo import describe

ROUNDS = 7


@dataclass(frozen=True)
class Figures:
    """Of one network as compiled, for one sample."""

    score: Accuracy | Perplexity | None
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
    """Both networks are scored through their compiled code, and the dense one is in float32.

    `pruning` is passed to `prune`.
    """
    chosen = Flags.of(flags)
    exact, threads = replace(chosen, precision="float32"), chosen.threads
    first = first_sample(data)
    example = first.inputs
    # The dense network first: data that does not suit it should fail before the long part.
    dense = checked(compile(model, example, **exact.by_name), model, example, exact)
    scored = has_own_score(dense, first)
    samples = None if pruning.get("method") == "data-free" else calibration
    sparse = prune(model, recipe, data=samples, example=example, **pruning)
    pruned = compile(sparse, example, **compiler_options(chosen, calibration))
    checked(pruned, sparse, example, chosen)

    scores = [own_score(network, data) if scored else None for network in (dense, pruned)]
    if isinstance(scores[0], Accuracy) and describe(model).trained is not False:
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
        closeness=None if scored else closeness(pruned, dense, data),
        threads=threads,
        compiled=pruned,
    )


def _figures(network: Compiled, score: Accuracy | Perplexity | None, latency: Timing) -> Figures:
    return Figures(score=score, latency=latency, **size_of(network))
