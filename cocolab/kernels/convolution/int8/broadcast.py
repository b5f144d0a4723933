"""The generator of the int8 convolution whose lanes hold filters, for small pictures.

A picture of 7x7 pixels fills only 49 of its 64 lanes, and 18% of a 3x3 layer's products there
meet padding. This kernel computes neither:

    for each group of filters:
        for each register tile of a few pixels:
            for each tap that falls inside the picture:
                for each plane:
                    sums += a word of the input, in all lanes * vectors of weights
        turn the sums round, so that the lanes hold pixels again, and finish them

Its input is plain rows, `[row, column, plane]`, so each pixel's words are read in order.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from cocolab.kernels.builder import Builder, Int, Pointer, Vectors
from cocolab.kernels.dot_product import Dot, load_integers
from cocolab.kernels.epilogue import NO_TABLE, Epilogue
from cocolab.kernels.kernel import Floats, Int32s, Kernel, Place
from cocolab.kernels.vectors import Lanes, transposed


class BroadcastArguments(NamedTuple):
    source: Place
    result: Place  # these seven: see `epilogue_arguments`
    result_stride: int
    result_pitch: int
    residual: Place
    has_residual: int
    clamp: Floats
    clamped_sides: int
    bias: Floats
    scales: Floats
    starts: Int32s  # [group, border, filter]: what takes the zero point back out of a sum
    weights: Floats  # [group, tap, plane, filter]
    filters: int
    planes: int
    taps: int
    borders: int
    pace: int  # floats of the next group's weights that are asked for with each plane
    band_count: int
    bands: Int32s  # these five: see `Route`
    tiles: Int32s
    visits: Int32s
    places: Int32s
    lane_pixels: Int32s
    rounding: Floats = NO_TABLE
    restoring: Floats = NO_TABLE


@dataclass(frozen=True)
class Broadcast(Kernel):
    Arguments = BroadcastArguments

    dot: Dot
    pixels: int  # The register tile: at most so many pixels...
    vectors: int  # ...for so many vectors of filters.
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def sums(self) -> int:
        return self.pixels * self.vectors

    def emit(self, b: Builder, args: Any) -> None:
        group, band = b.chunk // args.band_count, args.bands + b.chunk % args.band_count * 2
        with b.range(band[0], band[2]) as number:
            tile = args.tiles + 4 * number
            sizes = [partial(self._tile, b, args, group, tile, n + 1) for n in range(self.pixels)]
            b.switch(tile[0] - 1, sizes)
        first = group * (self.vectors * b.lanes)
        filled = ((args.filters - first + (b.lanes - 1)) // b.lanes).at_most(self.vectors)
        with b.range(0, filled) as part, b.range(band[1], band[3]) as vector:
            pixels = args.lane_pixels + vector * b.lanes
            homes = [self._home(b, pixels[lane], part) for lane in range(b.lanes)]
            by_filter = [[own] for own in transposed(b, list(map(b.load, homes)))]
            self.epilogue.store(b, args, first + part * b.lanes, by_filter, [args.places[vector]])

    def _home(self, b: Builder, pixel: Int, part: Int | int) -> Pointer:
        """Where one vector of a pixel's outputs waits until it is turned round."""
        return b.scratch + pixel * (self.vectors * b.lanes) + part * b.lanes

    def _tile(self, b: Builder, args: Any, group: Int, tile: Pointer, pixels: int) -> Vectors:
        filters = self.vectors * b.lanes
        starts = args.starts + (group * args.borders + tile[1]) * filters
        sums = [b.load(starts + n * b.lanes) for n in range(self.vectors)] * pixels
        sums = b.loop(tile[3], tile[7], sums, partial(self._add_tap, b, args, group))
        for part in range(self.vectors):
            own = group * filters + part * b.lanes
            scale, bias = b.load(args.scales + own), b.load(args.bias + own)
            for pixel, total in enumerate(sums[part :: self.vectors]):
                output = b.multiply_add(Lanes(b, total).to_float().value, scale, bias)
                b.store(self._home(b, tile[2] + pixel, part), output)
        return []

    def _add_tap(self, b: Builder, args: Any, group: Int, number: Int, sums: Vectors) -> Vectors:
        filters, visit = self.vectors * b.lanes, args.visits + number * (1 + self.pixels)
        first = args.weights + (group * args.taps + visit[0]) * args.planes * filters
        following = (
            args.weights + ((group + 1) * args.taps * filters + number * args.pace) * args.planes
        )
        pixels = range(len(sums) // self.vectors)
        rows = [b.disguise(args.source + visit[1 + pixel] * args.planes) for pixel in pixels]

        def add_plane(plane: Int, sums: Vectors) -> Vectors:
            b.prefetch(following + plane * args.pace, 1)
            weights = [
                load_integers(b, first + plane * filters + n * b.lanes).value
                for n in range(self.vectors)
            ]
            totals, sums = iter(sums), []
            for row in rows:
                word = Lanes(b, b.splat(row[plane])).bits().value
                sums += [self.dot.add(b, next(totals), word, own) for own in weights]
            return sums

        return b.loop(0, args.planes, sums, add_plane)
