"""Spreads a sweep's pruning and scoring over a cluster, and leaves the timing to this machine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import Tensor

from cocolab.explore.study.scoring import Score
from cocolab.explore.study.settings import Settings
from cocolab.explore.study.study import Study
from cocolab.support.pool import Failure, open_pool

JOBS_IN_A_WAVE = 2  # for each worker


@dataclass
class RemoteStudy:
    """A study that each worker makes for itself, on first use."""

    make: Callable[[], Study]

    @cached_property
    def study(self) -> Study:
        return self.make()

    def work(self, points: Sequence[Settings]) -> tuple[dict[str, Tensor], list[Score]]:
        """Prune and score points that share one pruned network. Gives its weights and scores."""
        return self.study.pruned(points[0]).state_dict(), list(map(self.study.score, points))


def prepared(
    study: Study, remote: RemoteStudy, points: Sequence[Settings], client: Any
) -> Iterator[Settings]:
    """Yield each point once `study` needs only to time it. No worker is busy meanwhile."""
    groups = [tuple(same) for _, same in groupby(points, lambda p: p.pruning)]
    with open_pool(remote, client) as pool:
        while groups:
            size = JOBS_IN_A_WAVE * pool.size
            wave, groups = groups[:size], groups[size:]
            for group in wave:
                pool.start(group, RemoteStudy.work, group)
            outcomes = dict(pool.next_finished() for _ in wave)
            # What has succeeded is measured and saved before a failure ends the sweep.
            for group in sorted(wave, key=lambda group: isinstance(outcomes[group], Failure)):
                if isinstance(outcomes[group], Failure):
                    raise outcomes[group].error
                study.adopt(group, *outcomes[group])
                yield from group
