"""The tables that lead the broadcast kernel through a picture's pixels.

The result's vectors are cut into *bands*, and a band's pixels into register tiles. A pixel's
*border* is the taps of its window that fall inside the picture, and a tile's pixels share theirs.
"""

from collections import Counter
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from cocolab.graph.node import Shape
from cocolab.graph.windows import Window
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layout import Layout

Border = tuple[int, ...]


class Route(NamedTuple):
    """`bands` and `tiles` have one row more, at which the last one's runs end."""

    bands: np.ndarray  # the first of its sources, of its tiles and of its places
    sources: np.ndarray  # where each vector of the input starts in its plane
    tiles: np.ndarray  # how many pixels, their border, the first in the band, and the first visit
    visits: np.ndarray  # for each tap of each tile: the tap, and the row that each pixel reads
    places: np.ndarray  # where each vector of the result starts in its plane
    lane_pixels: np.ndarray  # [place, lane], counted from the band's first pixel


@lru_cache(maxsize=256)
def borders_of(windows: tuple[Window, Window], sides: Shape) -> Counter[Border]:
    """How many outputs have each border."""
    return Counter(tuple(window) for window in _windows_inside(windows, sides))


def _windows_inside(windows: tuple[Window, Window], sides: Shape) -> list[dict[int, int]]:
    """For each output, the number of the pixel under each tap that falls inside the picture."""

    def lines(window: Window, side: int) -> list[list[tuple[int, int]]]:
        firsts = np.arange(window.positions(side)) * window.stride - window.before
        every = np.add.outer(firsts, np.arange(window.taps) * window.dilation).tolist()
        return [[(tap, n) for tap, n in enumerate(own) if 0 <= n < side] for own in every]

    return [
        {
            down * windows[1].taps + across: row * sides[1] + col
            for down, row in rows
            for across, col in cols
        }
        for rows, cols in product(*map(lines, windows, sides))
    ]


@lru_cache(maxsize=64)
def route_for(
    windows: tuple[Window, Window], reads: Layout, writes: Layout, band_count: int, tile_pixels: int
) -> Route:
    lanes, inside = writes.grid.lanes, _windows_inside(windows, reads.shape[2:])
    borders = list(borders_of(windows, reads.shape[2:]))
    border_of = np.array([borders.index(tuple(window)) for window in inside])
    read, written = (np.add.outer(*each.offsets()[1:]).ravel() for each in (reads, writes))
    under = [read[list(window.values())] for window in inside]
    places, place_of = np.unique(written - written % lanes, return_inverse=True)
    lane_pixels = np.zeros((len(places), lanes), np.int32)  # an idle lane repeats the first pixel
    bands, sources, tiles, visits = [(0, 0, 0)], list[int](), [], list[np.ndarray]()
    for band in np.array_split(np.arange(len(places)), min(band_count, len(places))):
        (pixels,) = np.nonzero(np.isin(place_of, band))
        pixels, first = pixels[np.argsort(border_of[pixels], kind="stable")], 0
        lane_pixels[place_of[pixels], written[pixels] % lanes] = np.arange(len(pixels))
        vectors = np.unique(np.concatenate([under[pixel] for pixel in pixels]) // lanes)
        for border in np.unique(border_of[pixels]):
            alike = pixels[border_of[pixels] == border]
            for own in np.array_split(alike, ceil_div(len(alike), tile_pixels)):
                vector, lane = np.divmod([under[n] for n in np.resize(own, tile_pixels)], lanes)
                rows = np.searchsorted(vectors, vector) * lanes + lane
                tiles.append((len(own), border, first, len(visits)))
                visits += list(np.column_stack([borders[border], rows.T]))
                first += len(own)
        sources += list(vectors * lanes)
        bands.append((len(sources), len(tiles), band[-1] + 1))
    tiles.append((0, 0, 0, len(visits)))
    tables = bands, sources, tiles, visits, places, lane_pixels
    return Route(*(np.array(table, np.int32) for table in tables))
