"""Enlarges a frame in overlapping tiles of one size, so that memory does not grow with it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from cocolab.apps.frames import Frame, Process, Yuv, size_of
from cocolab.apps.network_io import Size

MARGIN = 16  # A network that looks no further gives what it would on the whole frame.


def in_tiles(process: Process, frame: Frame, tile: Size, zoom: int) -> Frame:
    height, width = size_of(frame)
    padded = max(height, tile[0]), max(width, tile[1])

    def pad(plane: np.ndarray, step: int) -> np.ndarray:
        more = [(0, side // step - now) for side, now in zip(padded, plane.shape, strict=False)]
        return np.pad(plane, more + [(0, 0)] * (plane.ndim - 2), mode="edge")

    def blank(plane: np.ndarray, _: int) -> np.ndarray:
        return np.empty((zoom * len(plane), zoom * plane.shape[1], *plane.shape[2:]), np.uint8)

    frame = _by_plane(frame, pad)
    whole = _by_plane(frame, blank)
    for (top, rows), (left, cols) in product(*map(_spans, padded, tile)):
        made = process(_cropped(frame, range(top, top + tile[0]), range(left, left + tile[1])))
        inner = _cropped(made, _zoomed(rows, top, zoom), _zoomed(cols, left, zoom))
        target = _cropped(whole, _zoomed(rows, 0, zoom), _zoomed(cols, 0, zoom))
        for place, plane in zip(_planes(target), _planes(inner), strict=True):
            place[...] = plane
    return _cropped(whole, range(zoom * height), range(zoom * width))


def _spans(length: int, tile: int) -> Iterator[tuple[int, range]]:
    """Where each tile starts, and the part of the frame that it answers for."""
    margin, done = min(MARGIN, tile // 8 * 2), 0
    while done < length:
        start = min(max(done - margin, 0), length - tile)
        end = length if start + tile == length else start + tile - margin
        yield start, range(done, end)
        done = end


def _zoomed(span: range, origin: int, zoom: int) -> range:
    return range(zoom * (span.start - origin), zoom * (span.stop - origin))


def _cropped(frame: Frame, rows: range, cols: range) -> Frame:
    def crop(plane: np.ndarray, step: int) -> np.ndarray:
        return plane[rows.start // step : rows.stop // step, cols.start // step : cols.stop // step]

    return _by_plane(frame, crop)


def _planes(frame: Frame) -> list[np.ndarray]:
    return [frame.y, frame.u, frame.v] if isinstance(frame, Yuv) else [frame]


def _by_plane(frame: Frame, change: Callable[[np.ndarray, int], np.ndarray]) -> Frame:
    """Applies `change` to each plane, with the pixels a side that each of its values stands for."""
    if isinstance(frame, Yuv):
        return replace(frame, y=change(frame.y, 1), u=change(frame.u, 2), v=change(frame.v, 2))
    return change(frame, 1)
