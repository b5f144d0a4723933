"""Fills in the menu's damages, by really pruning and refitting each layer at a few rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cocolab.explore.budget.menu import Menu, Option
from cocolab.explore.budget.records import Records
from cocolab.explore.budget.space import Space
from cocolab.pruning.allocation.sensitivity import damages, interpolated
from cocolab.pruning.jobs import WINOGRAD
from cocolab.support.pool import Pool

MOST_PROBES = 3  # for a layer in a family
LEAST_STEP = 3.5  # between two probes, in the weights lost for each that is kept

Probe = tuple[str, str, float]  # a family, a layer, and the share of it that stays


@dataclass(frozen=True)
class Calibrating:
    """What a worker needs to probe layers."""

    space: Space
    samples: Any

    def damages(self, probes: Sequence[Probe]) -> list[float | None]:
        """Each probe's damage, if it can be measured. All are of the plain or the Winograd form."""
        jobs, model = {}, self.space.model
        for family in self.space.families:
            if any(name == family.name for name, _, _ in probes):
                ladders = self.space.ladders(family)
                wanted = {
                    layer: [each for each in own if (family.name, layer.name, each.share) in probes]
                    for layer, own in ladders.levels.items()
                }
                found, model = ladders.probes(wanted).items(), ladders.model
                jobs |= {(family.name, job.layer.name, share): job for job, share in found}
        measured = damages(model, list(jobs.values()), self.samples)
        return [measured.get(jobs[probe]) for probe in probes]


def with_damages(menu: Menu, rounding: Mapping[str, float], pool: Pool, records: Records) -> Menu:
    """The menu with each option's damage, and without those whose damage cannot be measured.

    `rounding` is the damage that int8 does in each row, and `pool` shares a `Calibrating`.
    """
    known: dict[tuple[str, str], dict[float, float]] = {}
    parts = _parts(menu, pool.size)
    keys = [["damages", part] for part in parts]
    results = records.recall_all(keys, pool, Calibrating.damages, parts)
    for part, found in zip(parts, results, strict=True):
        for (family, name, share), damage in zip(part, found, strict=True):
            if damage is not None:
                known.setdefault((family, name), {})[share] = damage

    def damaged(name: str, option: Option) -> Option:
        pruning = interpolated([option.share], known[option.family, name])[0] if option.entry else 0
        rounded = rounding.get(menu.rows.get(name, ""), 0) if option.precision == "int8" else 0
        return option._replace(damage=float(pruning + rounded))

    options = {
        name: [damaged(name, o) for o in own if o.entry is None or (o.family, name) in known]
        for name, own in menu.options.items()
    }
    return replace(menu, options=options)


def _parts(menu: Menu, workers: int) -> list[list[Probe]]:
    """Deal the layers out to the workers. The Winograd form is another network, and goes apart."""
    parts: dict[tuple[bool, int], list[Probe]] = {}
    for number, (name, options) in enumerate(menu.options.items()):
        for family in menu.space.families:
            shares = sorted({each.share for each in options if each.family == family.name})
            for share in _probed(shares):
                part = parts.setdefault((family.scheme == WINOGRAD, number % workers), [])
                part.append((family.name, name, share))
    return list(parts.values())


def _probed(shares: Sequence[float]) -> list[float]:
    """A few of the shares, evenly spread. The lightest is always one, as it is the likeliest."""
    if not shares:
        return []
    odds = np.log(1 / np.array(shares) - 1)
    count = min(MOST_PROBES, 1 + int(np.ptp(odds) / np.log(LEAST_STEP)))
    wanted = np.linspace(odds.min(), odds.max(), count)
    return sorted({shares[np.abs(odds - each).argmin()] for each in wanted})
