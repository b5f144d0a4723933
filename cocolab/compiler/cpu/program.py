"""A program under construction, which knows where each value is and moves it when asked."""

from cocolab.compiler.lowering import Program
from cocolab.graph import Graph, Node
from cocolab.kernels.codes import Coding
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.elementwise import IN_ORDER, convert_step
from cocolab.kernels.operators.resampling import retile_step
from cocolab.kernels.operators.rounding import round_step
from cocolab.kernels.operators.transpose import can_transpose, transpose_step
from cocolab.runtime.plan import Transfer

Order = tuple[int, ...]


class CpuProgram(Program[Step | Transfer]):
    """A program of steps. A value may lie in the arena in one layout, or in several."""

    def __init__(self, graph: Graph, threads: int) -> None:
        super().__init__(graph)
        self._threads = threads
        self._stored: dict[str, Stored] = {}
        self._transposes: dict[str, tuple[Stored, Order]] = {}
        self._conversions: dict[tuple[Stored, Layout, Order], Stored] = {}
        self._roundings: dict[tuple[Stored, Coding], Stored] = {}

    def is_step(self, item: Step | Transfer | Node) -> bool:
        return isinstance(item, Step)

    def new(self, name: str, layout: Layout | None = None, coding: Coding | None = None) -> Stored:
        """Make room for a value in the arena, in this layout or else plain."""
        self._stored[name] = Stored.new(layout or Layout.plain(self._shape(name)), coding)
        return self._stored[name]

    def define(self, name: str, stored: Stored) -> None:
        self._stored[name] = stored

    def define_transposed(self, name: str, source: str, order: Order) -> None:
        """Note a transpose. Nothing moves until a reader says which layout it wants."""
        self._transposes[name] = self.stored(source), order

    def is_tiled(self, name: str) -> bool:
        return name in self._stored and self._stored[name].layout.grid.lanes > 1

    def has_plain_copy(self, name: str) -> bool:
        return (self._stored[name], Layout.plain(self._shape(name)), IN_ORDER) in self._conversions

    def row_numbers(self, name: str, rows: int) -> Stored:
        """Integers in the arena, checked on their way in against a table of so many rows."""
        stored = Stored.new(Layout.plain(self._shape(name)))
        self.append(Transfer(name, stored.buffer, self._shape(name), inward=True, below=rows))
        self._tensors_read.add(name)
        return stored

    def layout_of(self, name: str) -> Layout:
        """The value's layout, as it would be for floats."""
        if (stored := self._stored.get(name)) is None:
            return Layout.plain(self._shape(name))
        return stored.layout.with_channels(self._shape(name)[1]) if stored.coding else stored.layout

    def coding_of(self, name: str) -> Coding | None:
        return self._stored[name].coding if name in self._stored else None

    def plain(self, name: str) -> Stored:
        return self.stored(name, Layout.plain(self._shape(name)))

    def stored(self, name: str, layout: Layout | None = None) -> Stored:
        """The value in the arena: in this layout, or else in the one that it was made in."""
        if name in self._transposes:
            source, order = self._transposes[name]
            return self.converted(source, layout or self.layout_of(name), order)
        if name not in self._stored:
            self.append(Transfer(name, self.new(name).buffer, self._shape(name), inward=True))
            self._tensors_read.add(name)
        return self.converted(self._stored[name], layout or self._stored[name].layout)

    def coded(self, name: str, layout: Layout, coding: Coding | None) -> Stored:
        """The value in these tiles: as such codes, or with None as floats."""
        if coding == self.coding_of(name):
            return self.stored(name, layout)
        assert coding is not None and self.coding_of(name) is None
        # Codes are quicker to move, so they are made first, if that can be done by whole vectors.
        lanes = layout.grid.lanes
        first = name not in self._transposes and self.layout_of(name).channel_stride % lanes == 0
        source = self.stored(name, None if first else layout)
        if (source, coding) not in self._roundings:
            result = self._roundings[source, coding] = Stored.new(source.layout, coding)
            self.append(round_step(source, result, lanes, self._threads))
        return self.converted(self._roundings[source, coding], layout)

    def converted(self, source: Stored, layout: Layout, order: Order = IN_ORDER) -> Stored:
        layout = layout.with_channels(source.coding.planes) if source.coding else layout
        if source.layout == layout and order == IN_ORDER:
            return source
        if (source, layout, order) not in self._conversions:
            result = self._conversions[source, layout, order] = Stored.new(layout, source.coding)
            if order == IN_ORDER and layout.grid == source.layout.grid and layout.grid.lanes > 1:
                self.append(retile_step(source, result, self._threads))
            elif can_transpose(source.layout, layout, order):
                self.append(transpose_step(source, result, self._threads, order))
            else:
                self.append(convert_step(source, result, self._threads, order))
        return self._conversions[source, layout, order]

    def _fetch(self, name: str) -> None:
        self.append(Transfer(name, self.plain(name).buffer, self._shape(name), inward=False))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._graph.types[name].shape
