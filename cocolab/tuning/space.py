"""The legal schedules of one task. Generated code checks no bounds, so no other may be run.

Each field of a schedule is a gene, and its options depend only on the genes before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from cocolab.kernels.convolution import scheduling
from cocolab.kernels.convolution.int8 import scheduling as integer_scheduling
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.kernel import USUAL_CHUNKS, ceil_div
from cocolab.tuning.task import Task

GENES = (
    *("method", "rows", "cols", "filters", "pool", "reorder", "live_taps", "channels"),
    *("packed", "unroll", "filter_blocks", "filters_first", "chunks"),
)
_FILTER_BLOCKS, _CHUNKS = (1, 2, 4, 8, 16), (1, 2, 4, 8, USUAL_CHUNKS, 32)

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

    def seen_by(self, method: str) -> Layer:
        return self.task.layer.by_taps if method == "taps" else self.task.layer

    @cached_property
    def tiles(self) -> dict[str, list[Schedule]]:
        """The register tiles of each method that the layer and the flags allow."""
        layer, target, allowed = self.task.layer, self.task.target, self.task.methods
        if layer.dot:
            return integer_scheduling.integer_tiles(layer, target, free=bool(allowed))
        if layer.is_depthwise:
            return {"depthwise": list(scheduling.strips(layer, target))}
        tiles = {"direct": list(scheduling.register_tiles(layer, target))}
        if "taps" in allowed and layer.patterns:
            single = scheduling.register_tiles(layer.by_taps, target)
            tiles["taps"] = [replace(tile, method="taps") for tile in single]
        if "winograd" in allowed and scheduling.suits_winograd(layer):
            tiles["winograd"] = list(scheduling.winograd_tiles(layer, target))
        return tiles

    def _options(self, gene: str, schedule: Schedule) -> Sequence[Any]:
        if gene == "method":
            return list(self.tiles)
        tiles = self.tiles[schedule.method]
        for side in ("rows", "cols", "filters"):
            if gene == side:
                return sorted({getattr(tile, side) for tile in tiles})
            tiles = [tile for tile in tiles if getattr(tile, side) == getattr(schedule, side)]
        tile, shares_work = tiles[0], self.task.threads > 1
        if gene == "chunks" and shares_work and tile.method != "winograd":
            return _CHUNKS
        if gene == "filters_first" and tile.method != "winograd":
            matters = tile.method == "depthwise" or shares_work or schedule.filter_blocks > 1
            return (False, True) if matters else (False,)
        if self.task.layer.dot:
            return self._integer_options(gene, tile)
        if tile.method in ("direct", "taps"):
            return self._direct_options(gene, tile)
        return (getattr(tile, gene),)

    def _integer_options(self, gene: str, tile: Schedule) -> Sequence[Any]:
        layer, target = self.task.layer, self.task.target
        if gene == "channels":
            most = integer_scheduling.most_channels(layer, tile, target, scheduling.LARGEST_PATCH)
            return _equal_parts(layer.weight[1], most)
        if gene in ("pool", "unroll", "filter_blocks"):
            return self._direct_options(gene, tile)
        return (getattr(tile, gene),)

    def _direct_options(self, gene: str, tile: Schedule) -> Sequence[Any]:
        layer = self.seen_by(tile.method)
        match gene:
            case "pool":
                return sorted({False, tile.pool})
            case "reorder":
                return (self.task.flags.reorder,)
            case "live_taps" if layer.patterns and self.task.flags.reuse_loads:
                return _equal_parts(len(layer.patterns[0]), tile.live_taps)
            case "live_taps":
                return (1,)
            case "channels":
                most = scheduling.channels_within(layer, tile, scheduling.LARGEST_PATCH)
                return _equal_parts(layer.weight[1], most)
            case "packed" if layer.is_flat:
                return (False, True)
            case "unroll":
                return (1, 2) if layer.patterns else (1, 2, 4)
            case "filter_blocks":
                groups = ceil_div(layer.weight[0] // layer.groups, tile.filters)
                return [blocks for blocks in _FILTER_BLOCKS if blocks <= groups]
        return (getattr(tile, gene),)


def _equal_parts(total: int, most: int) -> list[int]:
    """The sizes, up to `most`, that cut `total` into parts as equal as can be."""
    return sorted({ceil_div(total, ceil_div(total, size)) for size in range(1, most + 1)})
