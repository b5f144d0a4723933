"""Chooses the layout of a move's result, and sees when tensors can share memory instead."""

import math
from collections.abc import Mapping, Sequence

from cocolab.graph.node import Shape
from cocolab.graph.pieces import READ, WRITE, Piece
from cocolab.graph.windows import Window
from cocolab.kernels.kernel import LINE_FLOATS, Place, ceil_div
from cocolab.kernels.layout import Grid, Layout, Stored, grids_of, layouts_for_window
from cocolab.kernels.operators.move import Source, in_memory, layout_of
from cocolab.kernels.operators.move_sections import fills_vectors

Pieces = Sequence[Piece]


def natural_layout(pieces: Pieces, sources: Mapping[str, Source], shape: Shape) -> Layout:
    """The layout for a reader that has no wish: tiles, if pixels in tiles stay pixels."""
    tiled = [piece for piece in pieces if layout_of(sources[piece.source]).grid.lanes > 1]
    if len(shape) != 4 or not tiled:
        return Layout.plain(shape)
    largest = max(tiled, key=lambda piece: piece.size)  # it is spared a conversion
    given = layout_of(sources[largest.source])
    if given.shape[0] != shape[0]:
        return Layout.plain(shape)
    choices = [snug(shape, grid) for grid in grids_of(given.grid.lanes, shape[0])]
    is_multiple = not any(
        made % side for made, side in zip(shape[2:], given.shape[2:], strict=True)
    )
    if is_multiple:
        down, across = (given.tile[n] * shape[2 + n] // given.shape[2 + n] for n in (0, 1))
        choices = [Layout(shape, given.grid, (down, across))]
    for layout in choices:  # as when a picture becomes a row of tokens
        if in_memory(largest, given, layout).shift is not None:
            return layout
    if _makes_pixels_channels(largest, given.shape, shape):
        return Layout.plain(shape)
    near, windows = snug(shape, given.grid), (Window(), Window())
    return (
        choices[0] if is_multiple else layouts_for_window(near, shape, windows, near.grid.lanes)[0]
    )


def snug(shape: Shape, grid: Grid) -> Layout:
    """The smallest tiles that hold the picture, which is what the next layer wants."""
    return Layout(shape, grid, (ceil_div(shape[2], grid.rows), ceil_div(shape[3], grid.cols)))


def view_of(pieces: Pieces, sources: Mapping[str, Source], layout: Layout) -> Stored | None:
    """The result as a part of its source's memory, if it already lies there in this layout."""
    source, result = sources[pieces[0].source], Stored.new(layout)
    if not isinstance(source, Stored) or len({piece.source for piece in pieces}) > 1:
        return None
    if (shift := _shift(pieces, source.layout, layout)) is None:
        return None
    if (shift, result.buffer.floats) == (0, source.buffer.floats):
        return Stored(source.buffer, layout)
    if not 0 <= -shift <= source.buffer.floats - result.buffer.floats or shift % layout.grid.lanes:
        return None
    result.buffer.within = Place(source.buffer, -shift)
    return result


def place_within(pieces: Pieces, source: Source, result: Stored) -> bool:
    """Have the source made where the result needs it, if these pieces are all of it, as it lies."""
    if not isinstance(source, Stored) or source.buffer.within is not None:
        return False
    given, floats = source.layout, source.buffer.floats
    if sum(piece.size for piece in pieces) != math.prod(given.shape):
        return False
    # Its maker writes whole cache lines, and whatever it likes beyond the picture.
    has_planes = given.channel_stride == result.layout.channel_stride and all(
        fills_vectors(piece, result.layout) for piece in pieces
    )
    if not (floats == math.prod(given.shape) or (has_planes and given.tile == result.layout.tile)):
        return False
    shift = _shift(pieces, given, result.layout)
    if shift is None or shift % LINE_FLOATS or floats % LINE_FLOATS:
        return False
    source.buffer.within = Place(result.buffer, shift)
    return True


def _shift(pieces: Pieces, source: Layout, result: Layout) -> int | None:
    shifts = {in_memory(piece, source, result).shift for piece in pieces}
    return shifts.pop() if len(shifts) == 1 else None


def _makes_pixels_channels(piece: Piece, source: Shape, result: Shape) -> bool:
    given, made = ((math.prod(shape[:2]), math.prod(shape[2:])) for shape in (source, result))
    piece = piece.by_axes(WRITE, made).by_axes(READ, given)
    steps = zip(piece.axes(READ, given), piece.axes(WRITE, made), strict=True)
    return any(1 in reads and 0 in writes for reads, writes in steps)
