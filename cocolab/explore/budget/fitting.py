"""`fit`: the compiler says what each layer costs, and the pruner what each is worth."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cocolab.batches import batches
from cocolab.compiler import compile
from cocolab.compiler.flags import Flags
from cocolab.data_defaults import for_network
from cocolab.errors import InputError
from cocolab.explore.budget.device_latency import DeviceLatency
from cocolab.explore.budget.device_timings import Paths, read_timings
from cocolab.explore.budget.measured_latency import TIMED_SHARES, MeasuredLatency
from cocolab.explore.machine_lock import machine_lock
from cocolab.explore.study.scoring import Scorer
from cocolab.graph.pytorch.modules import plain_copy, require_eval
from cocolab.measure.metrics import Metric
from cocolab.measure.overlap import sample_digest
from cocolab.measure.perplexity import next_tokens
from cocolab.pruning import Recipe, prune
from cocolab.pruning.allocation.spreading import Costs, Survey, survey
from cocolab.pruning.calibration.samples import MOST_SAMPLES
from cocolab.pruning.planner import Planner
from cocolab.pruning.recipe import require_recipe
from cocolab.zoo import ModelCard, describe

MOST_TRIES = 6
NEAR_ENOUGH = 0.95  # of the budget
HELD_OUT = 4  # one sample in so many judges between the last two recipes


@torch.inference_mode(False)  # the survey goes backwards through the network
def fit(
    model: nn.Module,
    example: Tensor,
    data: Any,
    *,
    latency_ms: float,
    metric: Metric | None = None,
    recipe: Recipe | None = None,
    scheme: str | None = None,
    timings: Paths | None = None,
    **flags: Any,
) -> Recipe:
    """The most accurate recipe found whose compiled network answers `example` within the budget.

    Args:
        model: A network in eval mode. It is left as it is.
        example: The input to time, batch and all.
        data: Inputs to calibrate on. Do not report accuracy on them.
        latency_ms: The budget, on this machine or the device of `timings`.
        metric: `f(outputs, targets)`, which judges the last two recipes: one of torch's losses,
            or your own in `cocolab.higher_is_better` or `cocolab.lower_is_better`. Without one,
            the lower perplexity wins, or else the outputs nearer to the dense ones.
        recipe: Gives the shapes (`patterns`, `entries`, `block`), and in `layers` what is fixed.
        scheme: A scheme's name, as for `prune`. Prune to the result under the same one.
        timings: The CSV file that the example program of an export wrote on a device, or several,
            from exports at different recipes. Latency is estimated from them, and not timed here.
        **flags: As for `compile`.
    """
    require_eval(model)
    if isinstance(latency_ms, bool) or not isinstance(latency_ms, Real) or not latency_ms > 0:
        raise InputError(f"latency_ms must be a positive number, not {latency_ms!r}.")
    if not isinstance(example, Tensor | np.ndarray):
        raise InputError(f"example must be one tensor or array, not {type(example).__name__}.")
    recipe = Recipe() if recipe is None else recipe
    require_recipe(recipe)
    data = for_network(data, model, labelled=metric is not None)
    model = plain_copy(model).cpu()
    example = torch.as_tensor(example).cpu()
    if timings is None:
        estimator = MeasuredLatency(model, example, Flags.of(flags), scheme=scheme)
    else:
        estimator = DeviceLatency.of(model, example, flags, read_timings(timings), scheme)
    fitting, scorer = _split(data, metric, describe(model))
    rough = _survey(estimator, recipe, None)

    with machine_lock():
        if (longest := estimator.latency(rough.at_share(1))) <= latency_ms:
            return estimator.checked(rough.at_share(1))
        dense, _ = scorer.outputs(model, "Judging")  # unsuitable data fails before the long work
        costs = estimator.costs(rough)
        quickest = rough.within(costs, 0)
        if (shortest := min(estimator.latency(quickest), longest)) > latency_ms:
            raise InputError(
                f"No recipe meets latency_ms={latency_ms:g}: the best possible {estimator.where} "
                f"is {shortest:.3g} ms. Allow that much, or use more threads or a smaller input."
            )
        careful = _survey(estimator, recipe, fitting)
        families = partial(_spread, careful, costs), partial(_even, rough)
        finalists = [
            _largest_within(latency_ms, family, estimator, shortest, longest) or quickest
            for family in families
        ]

    def merit(finalist: Recipe) -> float:
        pruned = compile(prune(model, finalist, data=fitting, scheme=scheme), scorer.example)
        return scorer.score(*scorer.outputs(pruned, "Judging"), dense).merit

    return estimator.checked(max(finalists, key=merit))


def _survey(estimator: MeasuredLatency, recipe: Recipe, data: Any) -> Survey:
    """Survey the layers of the search. Those outside it keep the recipe's own settings.

    A rate just above 1 serves only to bring layers into the search.
    """
    shapes = replace(recipe, connectivity=1.01, pointwise=1.01, allocation="global")
    planner = Planner(estimator.model, shapes, estimator.scheme, estimator.example)
    found = survey(planner.model, shapes, data, estimator.example, planner.scheme)
    return replace(found, recipe=recipe)


def _split(data: Any, metric: Metric | None, card: ModelCard) -> tuple[list[Tensor], Scorer]:
    """Split the data into samples to fit to and a scorer of others. A repeat is taken once."""
    read = [(x[0], y if y is None else y[0]) for x, y in batches(data, 1, limit=MOST_SAMPLES)]
    samples = list({sample_digest(sample[0]): sample for sample in read}.values())
    if len(samples) < HELD_OUT:
        raise InputError(
            f"fit needs at least {HELD_OUT} samples that differ, and does best with hundreds."
        )
    fitting = [inputs for number, (inputs, _) in enumerate(samples) if number % HELD_OUT]
    held_out = samples[::HELD_OUT]
    if metric is None and next_tokens(next(batches(held_out)), card) is None:
        held_out = [(inputs, None) for inputs, _ in held_out]  # a distance tells more than top-1
    return fitting, Scorer(held_out, metric, None, card)


def _spread(found: Survey, costs: Costs, size: float) -> Recipe:
    """The best recipe on the way from the quickest, at `size` 0, to the dense network at 1."""
    low, high = (sum(pick(costs[name]) for name in found.options) for pick in (min, max))
    return found.within(costs, low + size * (high - low))


def _even(found: Survey, size: float) -> Recipe:
    return found.at_share(max(size, TIMED_SHARES[-1]))


def _largest_within(
    budget: float,
    family: Callable[[float], Recipe],
    estimator: MeasuredLatency,
    low: float,
    high: float,
) -> Recipe | None:
    """The largest recipe of the family whose latency is within the budget, by false position."""
    (small, quick), (large, slow), best = (0.0, low), (1.0, high), None
    goal = max(math.sqrt(NEAR_ENOUGH) * budget, low)
    for _ in range(MOST_TRIES):
        size = small + (large - small) * (goal - quick) / (slow - quick)
        recipe = family(size)
        taken = estimator.latency(recipe)
        if taken > budget:
            large, slow = size, taken
            continue
        small, quick, best = size, taken, recipe
        if taken >= NEAR_ENOUGH * budget:
            break
    return best
