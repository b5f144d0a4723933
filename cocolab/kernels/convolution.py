"""The generator of convolutions: pattern, block, CSR and dense, from one template.

    for each register tile:
        for each block of channels:
            copy the patch under the tile
            for each group of filters:
                for each pattern:
                    for each entry with that pattern:    <- no branch inside
                        sums += weights * patch

An entry is an FKW kernel, whose pattern has several taps, or one column of a sparse or dense
matrix, whose pattern is a single tap. The sums stay in registers.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from cocolab.kernels.builder import Builder, Int, Pointer, Vectors
from cocolab.kernels.kernel import Floats, Int32s, Int64s, Kernel, Place, UInt16s
from cocolab.kernels.patch import Patch
from cocolab.storage.patterns import Pattern, PatternSet


class ConvolutionArguments(NamedTuple):
    source: Place
    source_stride: int  # from one channel to the next
    row_offsets: Int64s  # see `Layout.lines`
    row_masks: Int32s
    col_offsets: Int64s
    col_masks: Int32s
    patch_rows: Int64s
    result: Place
    result_stride: int
    result_pitch: int  # from one row to the next
    residual: Place
    has_residual: int
    clamp: Floats
    bias: Floats
    weights: Floats  # these five: see `Packed`
    cells: UInt16s
    patterns: UInt16s
    bounds: Int32s
    first_filters: Int32s
    filters: int
    groups: int
    channels: int
    block_channels: int
    blocks: int
    corners: Int32s  # top and left of each register tile
    tile_splits: Int32s  # a chunk is one run of tiles for one run of groups
    group_splits: Int32s
    group_runs: int


@dataclass(frozen=True)
class Convolution(Kernel):
    Arguments = ConvolutionArguments

    patch: Patch
    filters: int
    patterns: PatternSet
    live_taps: int
    dense: bool  # every group has the same entries, so one list of cells serves all
    reorder: bool  # a group's entries are sorted by pattern
    pool: bool

    @property
    def outputs(self) -> list[tuple[int, int]]:
        return list(product(range(self.patch.down.outputs), range(self.patch.across.outputs)))

    def emit(self, b: Builder, args: Any) -> None:
        tiles, groups = b.chunk // args.group_runs, b.chunk % args.group_runs
        first_group, last_group = args.group_splits[groups], args.group_splits[groups + 1]
        unfinished = b.scratch + args.block_channels * (self.patch.cells * b.lanes)
        with b.range(args.tile_splits[tiles], args.tile_splits[tiles + 1]) as tile:
            top, left = args.corners[2 * tile], args.corners[2 * tile + 1]
            with b.range(0, args.blocks) as block:
                start = block * args.block_channels
                count = (args.channels - start).at_most(args.block_channels)
                source = args.source + start * args.source_stride
                self.patch.emit_copy(b, args, source, count, top, left)
                with b.range(first_group, last_group) as group:
                    size = self.filters * len(self.outputs) * b.lanes
                    saved = unfinished + (group - first_group) * size
                    sums = self._start(b, args, block, group, saved)
                    sums = self._accumulate(b, args, block * args.groups + group, sums)
                    b.switch(
                        block + 1 < args.blocks,
                        [
                            lambda: self._finish(b, args, group, top, left, sums),
                            lambda: self._save(b, saved, sums),
                        ],
                    )

    def _start(self, b: Builder, args: Any, block: Int, group: Int, saved: Pointer) -> Vectors:
        """The sums, filter by filter: the bias at first, later what the last block left."""

        def from_bias() -> Vectors:
            bias = args.bias + args.first_filters[group]
            return [b.splat(bias[f]) for f in range(self.filters) for _ in self.outputs]

        def resumed() -> Vectors:
            return [b.load(saved + n * b.lanes) for n in range(self.filters * len(self.outputs))]

        return b.switch(block > 0, [from_bias, resumed])

    def _save(self, b: Builder, saved: Pointer, sums: Vectors) -> Vectors:
        for n, total in enumerate(sums):
            b.store(saved + n * b.lanes, total)
        return []

    def _accumulate(self, b: Builder, args: Any, run: Int, sums: Vectors) -> Vectors:
        bounds = args.bounds + run * (len(self.patterns) if self.reorder else 1)
        first = bounds[0]
        cells = args.cells + first * -1 if self.dense else args.cells

        def add_entry(pattern: Pattern, entry: Int, sums: Vectors) -> Vectors:
            weights = args.weights + entry * (len(pattern) * self.filters)
            return self._add_taps(b, pattern, b.scratch + cells[entry] * b.lanes, weights, sums)

        def add_any_entry(entry: Int, sums: Vectors) -> Vectors:
            cases = [partial(add_entry, pattern, entry, sums) for pattern in self.patterns]
            return b.switch(args.patterns[entry], cases)

        if not self.reorder:
            return b.loop(first, bounds[1], sums, add_any_entry)
        for number, pattern in enumerate(self.patterns):
            last = bounds[number + 1]
            sums = b.loop(first, last, sums, partial(add_entry, pattern))
            first = last
        return sums

    def _add_taps(
        self, b: Builder, pattern: Pattern, channel: Pointer, weights: Pointer, sums: Vectors
    ) -> Vectors:
        """Load-redundancy elimination: load each vector once, for all the sums that need it."""
        sums, filters = list(sums), range(self.filters)
        for taps, readers in self.sharing(pattern):
            if len(pattern) > self.live_taps:  # or LLVM would share more than the registers hold
                channel = b.disguise(channel)
            weight = {(t, f): b.splat(weights[t * self.filters + f]) for t in taps for f in filters}
            for cell, uses in readers.items():
                value = b.load(channel + cell * b.lanes)
                for (tap, output), f in product(uses, filters):
                    n = f * len(self.outputs) + output
                    sums[n] = b.multiply_add(value, weight[tap, f], sums[n])
        return sums

    def sharing(self, pattern: Pattern) -> list[tuple[range, dict[int, list[tuple[int, int]]]]]:
        """For each set of live taps: the cells to load, each with its (tap, output) readers."""
        rounds = []
        for first in range(0, len(pattern), self.live_taps):
            taps = range(first, min(first + self.live_taps, len(pattern)))
            readers: dict[int, list[tuple[int, int]]] = {}
            for tap, (output, place) in product(taps, enumerate(self.outputs)):
                readers.setdefault(self.patch.cell(*place, pattern[tap]), []).append((tap, output))
            rounds.append((taps, dict(sorted(readers.items()))))
        return rounds

    def _finish(
        self, b: Builder, args: Any, group: Int, top: Int, left: Int, sums: Vectors
    ) -> Vectors:
        """The epilogue, while the sums are still in registers."""
        if self.pool:
            top, left = top // 2, left // 2
        for f in range(self.filters):
            channel = args.first_filters[group] + f
            own = dict(zip(self.outputs, sums[f * len(self.outputs) :], strict=False))
            with b.when(channel < args.filters):  # the last group may not be full
                corner = channel * args.result_stride + top * args.result_pitch + left * b.lanes
                self._store(b, args, corner, _pooled(b, own) if self.pool else own)
        return []

    def _store(self, b: Builder, args: Any, corner: Int, sums: dict[tuple[int, int], Any]) -> None:
        def places(base: Pointer) -> list[Pointer]:
            rows = {row: b.disguise(base + (corner + args.result_pitch * row)) for row, _ in sums}
            return [rows[row] + col * b.lanes for row, col in sums]

        def with_residual() -> Vectors:
            pairs = zip(sums.values(), places(args.residual), strict=True)
            return [b.add(total, b.load(place)) for total, place in pairs]

        totals = b.switch(args.has_residual > 0, [lambda: list(sums.values()), with_residual])
        low, high = b.splat(args.clamp[0]), b.splat(args.clamp[1])
        for total, place in zip(totals, places(args.result), strict=True):
            b.store(place, b.clamp(total, low, high))


def _pooled(b: Builder, sums: dict[tuple[int, int], Any]) -> dict[tuple[int, int], Any]:
    squares: dict[tuple[int, int], Vectors] = {}
    for (row, col), total in sums.items():
        squares.setdefault((row // 2, col // 2), []).append(total)
    return {place: b.largest(square) for place, square in squares.items()}
