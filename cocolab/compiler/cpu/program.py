"""A program under construction, which knows where each value is and moves it when asked."""

from cocolab.graph import Graph, Node
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Layout, Stored
from cocolab.kernels.operators.elementwise import IN_ORDER, convert_step
from cocolab.kernels.operators.resampling import retile_step
from cocolab.kernels.operators.transpose import can_turn, turn_step
from cocolab.runtime.plan import Transfer

Order = tuple[int, ...]


class Program(list[Step | Transfer | Node]):
    """A value may be a torch tensor, or lie in the arena in one layout or several, or both."""

    def __init__(self, graph: Graph, threads: int) -> None:
        super().__init__()
        self._graph, self._threads = graph, threads
        self._tensors = {source.name for source in graph.inputs} | set(graph.constants)
        self._stored: dict[str, Stored] = {}
        self._transposes: dict[str, tuple[Stored, Order]] = {}
        self._conversions: dict[tuple[Stored, Layout, Order], Stored] = {}

    def define(self, name: str, stored: Stored) -> None:
        self._stored[name] = stored

    def define_transposed(self, name: str, source: str, order: Order) -> None:
        """Nothing moves until a reader says which layout it wants."""
        self._transposes[name] = self.stored(source), order

    def call_torch(self, node: Node) -> None:
        for name in node.inputs:
            self.need_tensor(name)
        self.append(node)
        self._tensors.add(node.name)

    def is_tiled(self, name: str) -> bool:
        return name in self._stored and self._stored[name].layout.grid.lanes > 1

    def has_plain_copy(self, name: str) -> bool:
        return (self._stored[name], Layout.plain(self._shape(name)), IN_ORDER) in self._conversions

    def need_tensor(self, name: str) -> None:
        if name not in self._tensors:
            self.append(Transfer(name, self.plain(name).buffer, self._shape(name), inward=False))
            self._tensors.add(name)

    def tensors_used(self) -> set[str]:
        read = {name for item in self if isinstance(item, Node) for name in item.inputs}
        moved = {item.name for item in self if isinstance(item, Transfer)}
        return read | moved | set(self._graph.output_names)

    def row_numbers(self, name: str, rows: int) -> Stored:
        """Integers in the arena, checked on their way in against a table of so many rows."""
        stored = Stored.new(Layout.plain(self._shape(name)))
        self.append(Transfer(name, stored.buffer, self._shape(name), inward=True, below=rows))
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
            self.define(name, Stored.new(Layout.plain(self._shape(name))))
            self.append(Transfer(name, self._stored[name].buffer, self._shape(name), inward=True))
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

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._graph.types[name].shape
