"""The legal schedules of one task. Generated code checks no bounds, so no other may be run.

Each field of a schedule is a gene, and its options depend only on the genes before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.convolution.methods import METHODS, methods_for
from cocolab.tuning.task import Task

GENES = (
    *("method", "rows", "cols", "filters", "pool", "reorder", "live_taps", "channels"),
    *("packed", "unroll", "filter_blocks", "filters_first", "chunks"),
)

# Given a gene, its present value and its options, picks one of those.
Pick = Callable[[str, Any, Sequence[Any]], Any]


def nearest(gene: str, value: Any, options: Sequence[Any]) -> Any:
    if gene == "method":
        return value if value in options else options[0]
    return min(options, key=lambda option: abs(math.log1p(option) - math.log1p(max(value, 0))))


class Space:
    def __init__(self, task: Task) -> None:
        self.task = task

    def __contains__(self, schedule: Schedule) -> bool:
        return schedule in (self.task.default, self.settle(schedule))

    def settle(self, schedule: Schedule, pick: Pick = nearest) -> Schedule:
        """A legal schedule, made gene by gene from any other."""
        for gene in GENES:
            value = getattr(schedule, gene)
            if (picked := pick(gene, value, self._options(gene, schedule))) != value:
                schedule = replace(schedule, **{gene: picked})
        return schedule

    @cached_property
    def tiles(self) -> dict[str, list[Schedule]]:
        """The register tiles of each method that the layer and the flags allow."""
        layer, target = self.task.layer, self.task.target
        methods = methods_for(layer, self.task.methods)
        return {m.name: tiles for m in methods if (tiles := list(m.tiles(layer, target)))}

    def _options(self, gene: str, schedule: Schedule) -> Sequence[Any]:
        if gene == "method":
            return list(self.tiles)
        tiles = self.tiles[schedule.method]
        for side in ("rows", "cols", "filters"):
            if gene == side:
                return sorted({getattr(tile, side) for tile in tiles})
            tiles = [tile for tile in tiles if getattr(tile, side) == getattr(schedule, side)]
        options = METHODS[schedule.method].options(self.task, tiles[0], schedule)
        return options.get(gene, (getattr(tiles[0], gene),))
