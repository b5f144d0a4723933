"""Fills in the menu's damages, by really pruning and refitting each layer at a few rates."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cocolab.errors import CocolabWarning
from cocolab.explore.budget.menu import Menu, Option
from cocolab.explore.budget.option_times import LEAST_SAVING
from cocolab.explore.budget.records import Records
from cocolab.explore.budget.space import Space
from cocolab.measure.metrics import Importance
from cocolab.pruning.allocation.sensitivity import (
    BY_WEIGHTS,
    CannotMeasure,
    damages,
    interpolated,
    measured_damages,
)
from cocolab.pruning.calibration.directions import weighed_by
from cocolab.pruning.jobs import WINOGRAD, Job
from cocolab.runtime.system import return_free_memory
from cocolab.support.pool import Failure, Pool, open_pool

MOST_PROBES = 3  # for a layer in a family
STEP = 5  # between two probes, in the weights lost for each that is kept
WORK_FOR_A_PART, MOST_PARTS = 5e9, 3  # multiply-adds of the network; see `_parts`

Probe = tuple[str, str, float]  # a family, a layer, and the share of it that stays


@dataclass(frozen=True)
class Probing:
    """What a worker needs to probe layers. With no samples, damage is the weight that is lost."""

    space: Space
    samples: Any
    importance: Importance | None = None

    def damages(self, probes: Sequence[Probe]) -> list[float | None]:
        """Each probe's damage, if it can be measured. All are of the plain or the Winograd form."""
        jobs, model = dict[Probe, Job](), self.space.model
        for family in self.space.families:
            if any(name == family.name for name, _, _ in probes):
                ladders = self.space.ladders(family)
                wanted = {
                    layer: [each for each in own if (family.name, layer.name, each.share) in probes]
                    for layer, own in ladders.levels.items()
                }
                found, model = ladders.probes(wanted).items(), ladders.model
                jobs |= {(family.name, job.layer.name, share): job for job, share in found}
        if self.samples:
            return_free_memory()
        try:
            with weighed_by(self.importance):
                measured = (measured_damages if self.samples else damages)(
                    model, list(jobs.values()), self.samples
                )
        except CannotMeasure as error:
            if error.__cause__:  # and not only that no layer of this part can be fitted
                warnings.warn(
                    f"Some layers cannot be probed. {error}", CocolabWarning, stacklevel=2
                )
            measured = {}
        return [measured.get(jobs[probe]) for probe in probes]


def with_damages(
    menu: Menu,
    samples: Any,
    records: Records,
    client: Any = None,
    importance: Importance | None = None,
) -> Menu:
    """The menu with each option's damage, and without those whose damage cannot be measured."""

    def weights_lost() -> dict[str, list[float]]:
        return _probed(menu, Pool(Probing(menu.space, None)), records, "weights lost")

    menu.space.release()
    if len(menu.space.families) > 1:
        menu = _screened(menu, weights_lost())
    with open_pool(Probing(menu.space, samples, importance), client) as pool:
        found = _probed(menu, pool, records, "damages")
    every = np.concatenate(list(found.values()))
    if np.isnan(every).any() and not (every > 0).any():
        warnings.warn(BY_WEIGHTS, CocolabWarning, stacklevel=2)
        found = weights_lost()
    options = {
        name: [
            each._replace(damage=each.damage + damage)
            for each, damage in zip(own, found[name], strict=True)
            if not np.isnan(damage)
        ]
        for name, own in menu.options.items()
    }
    unmeasured = {name for name, own in found.items() if np.isnan(own).any()}
    return replace(menu, options=options, unmeasured=unmeasured)


def _screened(menu: Menu, lost: Mapping[str, list[float]]) -> Menu:
    """Leave out each option that another beats in time and in weight lost, as probes are dear.

    Weights can be compared only within a form: among taps, among places, or as whole channels,
    which a refit makes up for best.
    """
    forms = {f.name: f.scheme for f in menu.space.families if f.scheme in (WINOGRAD, "channel")}

    def survivors(options: list[Option], losses: list[float]) -> list[Option]:
        noise = LEAST_SAVING * options[0].time

        def beats(other: Option, own: Option) -> bool:
            is_rival = other.family != own.family or other.precision != own.precision
            is_alike = other.entry is not None and forms.get(other.family) == forms.get(own.family)
            may_serve = other.precision == own.precision or menu.rounds_freely
            return is_rival and is_alike and may_serve and other.time <= own.time + noise

        pairs = list(zip(options, losses, strict=True))
        return [
            own
            for own, loss in pairs
            if not any(less < loss and beats(other, own) for other, less in pairs)
        ]

    return replace(menu, options={k: survivors(own, lost[k]) for k, own in menu.options.items()})


def _probed(menu: Menu, pool: Pool, records: Records, title: str) -> dict[str, list[float]]:
    """The damage of each option's zeros, on lines through a few probes. NaN if it is unknown."""
    known: dict[tuple[str, str], dict[float, float]] = {}
    shares = {
        (family.name, name): sorted({each.share for each in own if each.family == family.name})
        for name, own in menu.options.items()
        for family in menu.space.families
    }
    jumps = {family.name for family in menu.space.families if family.scheme == "channel"}
    probes = [
        (family, name, share)
        for (family, name), own in shares.items()
        for share in _a_few_of(own, may_jump=family in jumps)
    ]
    for part in _parts(menu.space, [p for p in probes if not records.get([title, p])], pool.size):
        pool.start(part, Probing.damages, part)
    while pool.busy:
        part, outcome = pool.next_finished()
        if isinstance(outcome, Failure):
            raise outcome.error
        for probe, damage in zip(part, outcome, strict=True):
            records.put([title, probe], {"damage": damage})
    for probe in probes:
        if (damage := records.get([title, probe])["damage"]) is not None:
            known.setdefault(probe[:2], {})[probe[2]] = damage

    def damage_of(name: str, option: Option) -> float:
        if (points := known.get((option.family, name))) is None:
            return np.nan if option.entry else 0.0
        return float(interpolated([option.share], points)[0])

    return {name: [damage_of(name, each) for each in own] for name, own in menu.options.items()}


def _parts(space: Space, probes: Sequence[Probe], workers: int) -> list[tuple[Probe, ...]]:
    """Cut the probes into jobs, each of neighbouring layers in the plain or the Winograd form.

    Each job costs some passes through the network, and a kill loses the one that is running.
    """
    count = max(workers, min(MOST_PARTS, math.ceil(sum(space.layers.values()) / WORK_FOR_A_PART)))
    places = {family.name for family in space.families if family.scheme == WINOGRAD}
    numbers = {layer.name: n * count // len(space.layers) for n, layer in enumerate(space.layers)}
    parts: dict[tuple[bool, int], list[Probe]] = {}
    for probe in probes:
        parts.setdefault((probe[0] in places, numbers[probe[1]]), []).append(probe)
    return list(map(tuple, parts.values()))


def _a_few_of(shares: Sequence[float], *, may_jump: bool) -> list[float]:
    """Cut the range of the shares into equal steps, and take the one in the middle of each.

    Where damage may jump, take their ends instead, so that nothing is extrapolated.
    """
    if not shares:
        return []
    odds = np.log(1 / np.array(shares) - 1)
    count = int(np.clip(np.ceil(np.ptp(odds) / np.log(STEP) - 0.5), 1, MOST_PROBES))
    steps = np.arange(count + 1) if may_jump else np.arange(count) + 0.5
    wanted = odds.min() + np.ptp(odds) * steps / count
    return sorted({shares[np.abs(odds - each).argmin()] for each in wanted})
