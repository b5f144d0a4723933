"""Pruning by magnitude: keep the largest weights as they are. It needs no data."""

from collections.abc import Iterable

from cocolab.pruning.jobs import Job


def by_magnitude(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.layer.weight.detach().masked_fill_(~job.mask_by_magnitude(), 0)
