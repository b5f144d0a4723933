"""The generator of the convolution whose lanes hold filters, for small pictures.

A picture of 7x7 pixels fills only 49 of its 64 lanes, and 18% of a 3x3 layer's products there
meet padding. This kernel computes neither:

    for each band of pixels:
        turn the input under it round, so that each pixel has a row of planes
        for each group of filters:
            for each register tile of a few pixels:
                for each tap that falls inside the picture:
                    for each plane:
                        sums += one number of the input, in all lanes * vectors of weights
            turn the sums round, so that the lanes hold pixels again, and finish them

Its input's tiles need not match its result's, so it also changes the layout at no cost.
A plane is a channel, or in int8 a word of several.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer, Vector, Vectors
from cocolab.kernels.epilogue import NO_TABLE, Epilogue
from cocolab.kernels.kernel import Floats, Int32s, Kernel, Place
from cocolab.kernels.vectors import transposed


class BroadcastArguments(NamedTuple):
    source: Place
    source_stride: int
    result: Place  # these seven: see `epilogue_arguments`
    result_stride: int
    result_pitch: int
    residual: Place
    has_residual: int
    clamp: Floats
    clamped_sides: int
    bias: Floats
    weights: Floats  # [group, tap, plane, filter]
    filters: int
    planes: int
    taps: int
    borders: int
    pitch: int  # from one pixel's row to the next
    rows_floats: int  # in the scratch memory, where the sums come after them
    pace: int  # floats of the next group's weights that are asked for with each plane
    work: Int32s  # for each chunk: its band, and its first and last group
    bands: Int32s  # these six: see `Route`
    sources: Int32s
    tiles: Int32s
    visits: Int32s
    places: Int32s
    lane_pixels: Int32s
    activation: Floats = NO_TABLE
    rounding: Floats = NO_TABLE
    restoring: Floats = NO_TABLE
    sum_levels: Floats = NO_TABLE
    scales: Floats = NO_TABLE  # these two are only for int8
    starts: Int32s = np.zeros(0, np.int32)  # [group, border, filter]: takes the zero point out


@dataclass(frozen=True)
class Broadcast(Kernel):
    Arguments = BroadcastArguments

    pixels: int  # The register tile: at most so many pixels...
    vectors: int  # ...for so many vectors of filters.
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def sums(self) -> int:
        return self.pixels * self.vectors

    def emit(self, b: Builder, args: Any) -> None:
        work = args.work + 3 * b.chunk
        band = args.bands + 3 * work[0]
        sources, tiles, places = ((band[n], band[3 + n]) for n in range(3))
        self._make_rows(b, args, *sources)
        with b.range(work[1], work[2]) as group:
            following = (
                args.weights + (group + 1) * args.taps * args.planes * self.vectors * b.lanes
            )
            ahead = following + args.tiles[4 * tiles[0] + 3] * args.pace * args.planes * -1
            with b.range(*tiles) as number:
                tile = args.tiles + 4 * number
                add_up = partial(self._tile, b, args, group, ahead, tile)
                b.switch(tile[0] - 1, [partial(add_up, n + 1) for n in range(self.pixels)])
            self._finish(b, args, group * (self.vectors * b.lanes), *places)

    def _make_rows(self, b: Builder, args: Any, first: Int, last: Int) -> None:
        with b.range(0, (args.planes + (b.lanes - 1)) // b.lanes) as square:
            plane = (square * b.lanes).at_most(args.planes - b.lanes)
            with b.range(first, last) as vector:
                source = args.source + args.sources[vector] + plane * args.source_stride
                rows = b.scratch + (vector - first) * b.lanes * args.pitch + plane
                words = [b.load(source + args.source_stride * n) for n in range(b.lanes)]
                for lane, row in enumerate(transposed(b, words)):
                    b.store(rows + args.pitch * lane, row)

    def _tile(
        self, b: Builder, args: Any, group: Int, ahead: Pointer, tile: Pointer, pixels: int
    ) -> Vectors:
        filters = self.vectors * b.lanes
        starts = self._starts(args, group, tile[1], filters)
        sums = [b.load(starts + n * b.lanes) for n in range(self.vectors)] * pixels
        sums = b.loop(tile[3], tile[7], sums, partial(self._add_tap, b, args, group, ahead))
        for part in range(self.vectors):
            first, totals = group * filters + part * b.lanes, sums[part :: self.vectors]
            for pixel, output in enumerate(self._outputs(b, args, first, totals)):
                b.store(self._home(b, args, tile[2] + pixel, part), output)
        return []

    def _add_tap(
        self, b: Builder, args: Any, group: Int, ahead: Pointer, number: Int, sums: Vectors
    ) -> Vectors:
        filters, visit = self.vectors * b.lanes, args.visits + number * (1 + self.pixels)
        first = args.weights + (group * args.taps + visit[0]) * args.planes * filters
        ahead += number * args.pace * args.planes
        pixels = range(len(sums) // self.vectors)
        rows = [b.disguise(b.scratch + visit[1 + pixel] * args.pitch) for pixel in pixels]

        def add_plane(plane: Int, sums: Vectors) -> Vectors:
            b.prefetch(ahead + plane * args.pace, 1)
            own = first + plane * filters
            weights = [b.load(own + n * b.lanes) for n in range(self.vectors)]
            totals, sums = iter(sums), []
            for row in rows:
                value = b.splat(row[plane])
                sums += [self._multiply_add(b, value, each, next(totals)) for each in weights]
            return sums

        return b.loop(0, args.planes, sums, add_plane)

    def _home(self, b: Builder, args: Any, pixel: Int, part: Int | int) -> Pointer:
        """Where one vector of a pixel's outputs waits until it is turned round."""
        return b.scratch + args.rows_floats + pixel * (self.vectors * b.lanes) + part * b.lanes

    def _finish(self, b: Builder, args: Any, first_filter: Int, first: Int, last: Int) -> None:
        filled = ((args.filters - first_filter + (b.lanes - 1)) // b.lanes).at_most(self.vectors)
        with b.range(0, filled) as part, b.range(first, last) as vector:
            pixels = args.lane_pixels + vector * b.lanes
            outputs = [b.load(self._home(b, args, pixels[n], part)) for n in range(b.lanes)]
            by_filter, places = [[own] for own in transposed(b, outputs)], [args.places[vector]]
            self.epilogue.store(b, args, first_filter + part * b.lanes, by_filter, places)

    # The arithmetic, which int8 replaces

    def _starts(self, args: Any, group: Int, border: Int, filters: int) -> Pointer:
        return args.bias + group * filters

    def _multiply_add(self, b: Builder, value: Vector, weights: Vector, total: Vector) -> Vector:
        return b.multiply_add(value, weights, total)

    def _outputs(self, b: Builder, args: Any, first: Int, totals: Vectors) -> Vectors:
        return totals
