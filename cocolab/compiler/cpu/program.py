"""A program under construction, which knows where each value is and moves it when asked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cocolab.compiler.cpu.move_layouts import natural_layout, place_within, view_of
from cocolab.compiler.lowering import Program
from cocolab.graph import Graph, Node
from cocolab.graph.pieces import Piece
from cocolab.kernels.codes import Coding
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.move import Source, conversion_step, move_step
from cocolab.kernels.operators.resampling import retile_step
from cocolab.kernels.operators.rounding import round_step
from cocolab.runtime.plan import Transfer


class Moved(NamedTuple):
    """A move that waits for a reader to say which layout it wants."""

    pieces: Sequence[Piece]
    sources: Mapping[str, Source]
    layout: Layout  # for a reader that does not mind


class CpuProgram(Program[Step | Transfer]):
    """A program of steps. A value may lie in the arena in one layout, or in several."""

    def __init__(self, graph: Graph, lanes: int, threads: int) -> None:
        super().__init__(graph)
        self._lanes, self._threads = lanes, threads
        self._stored: dict[str, Stored] = {}
        self._moves: dict[str, Moved] = {}
        self._made: dict[tuple[str, Layout], Stored] = {}  # of those
        self._conversions: dict[tuple[Stored, Layout], Stored] = {}
        self._roundings: dict[tuple[Stored, Coding], Stored] = {}

    def is_step(self, item: Step | Transfer | Node) -> bool:
        return isinstance(item, Step)

    def new(self, name: str, layout: Layout | None = None, coding: Coding | None = None) -> Stored:
        """Make room for a value in the arena, in this layout or else plain."""
        self._stored[name] = Stored.new(layout or Layout.plain(self._shape(name)), coding)
        return self._stored[name]

    def define(self, name: str, stored: Stored) -> None:
        self._stored[name] = stored

    def define_moved(self, name: str, pieces: Sequence[Piece]) -> bool:
        """Note a move, and say whether it is only a view. Nothing moves until it is read."""
        sources = {piece.source: self._source(piece.source) for piece in pieces}
        layout = natural_layout(pieces, sources, self._shape(name))
        if view := view_of(pieces, sources, layout):
            self._stored[name] = view
        else:
            self._moves[name] = Moved(pieces, sources, layout)
        return view is not None

    def is_tiled(self, name: str) -> bool:
        return self.layout_of(name).grid.lanes > 1

    def has_plain_copy(self, name: str) -> bool:
        plain = Layout.plain(self._shape(name))
        return (name, plain) in self._made or (self._stored.get(name), plain) in self._conversions

    def address(self, name: str) -> Stored:
        """Two floats' room in the arena that say where a tensor lies outside it."""
        if name not in self._stored:
            buffer = self.new(name, Layout.plain((2,))).buffer
            self.append(Transfer(name, buffer, (2,), inward=True, by_address=True))
        return self._stored[name]

    def layout_of(self, name: str) -> Layout:
        """The value's layout, as it would be for floats."""
        if name in self._moves:
            return self._moves[name].layout
        if (stored := self._stored.get(name)) is None:
            return Layout.plain(self._shape(name))
        return stored.layout.with_channels(self._shape(name)[1]) if stored.coding else stored.layout

    def coding_of(self, name: str) -> Coding | None:
        return self._stored[name].coding if name in self._stored else None

    def plain(self, name: str) -> Stored:
        return self.stored(name, Layout.plain(self._shape(name)))

    def stored(self, name: str, layout: Layout | None = None) -> Stored:
        """The value in the arena: in this layout, or else in the one that it was made in."""
        if name in self._moves:
            return self._moved(name, layout or self.layout_of(name))
        if name not in self._stored:
            self._transfer(name, self.new(name), inward=True)
            self._tensors_read.add(name)
        return self.converted(self._stored[name], layout or self._stored[name].layout)

    def coded(self, name: str, layout: Layout, coding: Coding | None) -> Stored:
        """The value in these tiles: as such codes, or with None as floats."""
        if coding == self.coding_of(name):
            return self.stored(name, layout)
        assert coding is not None and self.coding_of(name) is None
        # Codes are quicker to move, so they are made first, if that can be done by whole vectors.
        lanes = layout.grid.lanes
        first = name not in self._moves and self.layout_of(name).channel_stride % lanes == 0
        source = self.stored(name, None if first else layout)
        if (source, coding) not in self._roundings:
            result = self._roundings[source, coding] = Stored.new(source.layout, coding)
            self.append(round_step(source, result, lanes, self._threads))
        return self.converted(self._roundings[source, coding], layout)

    def converted(self, source: Stored, layout: Layout) -> Stored:
        layout = layout.with_channels(source.coding.planes) if source.coding else layout
        if source.layout == layout:
            return source
        if (source, layout) not in self._conversions:
            result = self._conversions[source, layout] = Stored.new(layout, source.coding)
            if layout.grid == source.layout.grid and layout.grid.lanes > 1:
                self.append(retile_step(source, result, self._threads))
            else:
                self.append(conversion_step(source, result, self._lanes, self._threads))
        return self._conversions[source, layout]

    def _source(self, name: str) -> Source:
        if name in self._graph.constants:
            return self._graph.constants[name].float().numpy(force=True)
        return self.stored(name)

    def _moved(self, name: str, layout: Layout) -> Stored:
        if (name, layout) not in self._made:
            pieces, given, _ = self._moves[name]
            sources = {key: self._in_like_tiles(source, layout) for key, source in given.items()}
            view = view_of(pieces, sources, layout)
            self._made[name, layout] = view or self._gathered(pieces, sources, Stored.new(layout))
        return self._made[name, layout]

    def _in_like_tiles(self, source: Source, layout: Layout) -> Source:
        """A picture of this size on this grid in these tiles, from which whole vectors can move."""
        if not isinstance(source, Stored) or layout.grid.lanes == 1:
            return source
        is_like = (source.layout.grid, source.layout.shape[2:]) == (layout.grid, layout.shape[2:])
        like = Layout(source.layout.shape, layout.grid, layout.tile)
        return self.converted(source, like) if is_like else source

    def _gathered(
        self, pieces: Sequence[Piece], sources: Mapping[str, Source], result: Stored
    ) -> Stored:
        by_source: dict[str, list[Piece]] = {}
        for piece in pieces:
            by_source.setdefault(piece.source, []).append(piece)
        placed = {key for key, own in by_source.items() if place_within(own, sources[key], result)}
        if left := [piece for piece in pieces if piece.source not in placed]:
            self.append(move_step(left, sources, result, self._lanes, self._threads))
        return result

    def _fetch(self, name: str) -> None:
        self._transfer(name, self.plain(name), inward=False)

    def _transfer(self, name: str, plain: Stored, *, inward: bool) -> None:
        kind = self._graph.types[name]
        self.append(Transfer(name, plain.buffer, kind.shape, inward, kind.dtype))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._graph.types[name].shape
