"""Pruning by magnitude: keep the largest weights as they are. It needs no data."""

from collections.abc import Iterable

from cocolab.pruning.jobs import Job


def by_magnitude(jobs: Iterable[Job]) -> None:
    for job in jobs:
        weight = job.layer.weight.detach()
        weight.masked_fill_(~job.mask(weight, weight.float().square()), 0)
