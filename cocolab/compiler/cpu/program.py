"""A program under construction, which knows where each value is and moves it when asked."""

from cocolab.compiler.lowering import Program
from cocolab.graph import Graph, Node
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.elementwise import IN_ORDER, convert_step
from cocolab.kernels.operators.resampling import retile_step
from cocolab.kernels.operators.transpose import can_turn, turn_step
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

    def is_step(self, item: Step | Transfer | Node) -> bool:
        return isinstance(item, Step)

    def new(self, name: str, layout: Layout | None = None) -> Stored:
        """Make room for a value in the arena, in this layout or else plain."""
        self._stored[name] = Stored.new(layout or Layout.plain(self._shape(name)))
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
        return (
            self._stored[name].layout if name in self._stored else Layout.plain(self._shape(name))
        )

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

    def converted(self, source: Stored, layout: Layout, order: Order = IN_ORDER) -> Stored:
        if source.layout == layout and order == IN_ORDER:
            return source
        if (source, layout, order) not in self._conversions:
            result = self._conversions[source, layout, order] = Stored.new(layout)
            if order == IN_ORDER and layout.grid == source.layout.grid and layout.grid.lanes > 1:
                self.append(retile_step(source, result, self._threads))
            elif can_turn(source.layout, layout, order):
                self.append(turn_step(source, result, self._threads, order))
            else:
                self.append(convert_step(source, result, self._threads, order))
        return self._conversions[source, layout, order]

    def _fetch(self, name: str) -> None:
        self.append(Transfer(name, self.plain(name).buffer, self._shape(name), inward=False))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._graph.types[name].shape
