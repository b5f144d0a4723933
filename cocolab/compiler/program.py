"""A program under construction, which knows where each value is and moves it when asked."""

from cocolab.graph import Graph, Node
from cocolab.kernels.elementwise import convert_step
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Layout, Stored
from cocolab.runtime.plan import Transfer


class Program(list[Step | Transfer | Node]):
    """A value may be a torch tensor, or lie in the arena in one layout or several, or both."""

    def __init__(self, graph: Graph, threads: int) -> None:
        super().__init__()
        self._graph, self._threads = graph, threads
        self._tensors = {source.name for source in graph.inputs} | set(graph.constants)
        self._from_torch: set[str] = set()
        self._stored: dict[str, Stored] = {}
        self._conversions: dict[tuple[Stored, Layout], Stored] = {}

    def define(self, name: str, stored: Stored) -> None:
        self._stored[name] = stored

    def call_torch(self, node: Node) -> None:
        for name in node.inputs:
            self.need_tensor(name)
        self.append(node)
        self._tensors.add(node.name)
        self._from_torch.add(node.name)

    def is_from_torch(self, name: str) -> bool:
        return name in self._from_torch

    def need_tensor(self, name: str) -> None:
        if name not in self._tensors:
            self.append(Transfer(name, self.plain(name).buffer, self._shape(name), inward=False))
            self._tensors.add(name)

    def tensors_used(self) -> set[str]:
        read = {name for item in self if isinstance(item, Node) for name in item.inputs}
        moved = {item.name for item in self if isinstance(item, Transfer)}
        return read | moved | set(self._graph.output_names)

    def layout_of(self, name: str) -> Layout:
        return self.stored(name).layout

    def plain(self, name: str) -> Stored:
        return self.stored(name, Layout.plain(self._shape(name)))

    def stored(self, name: str, layout: Layout | None = None) -> Stored:
        """The value in the arena: in this layout, or else in the one that it was made in."""
        if name not in self._stored:
            self.define(name, Stored.new(Layout.plain(self._shape(name))))
            self.append(Transfer(name, self._stored[name].buffer, self._shape(name), inward=True))
        return self.converted(self._stored[name], layout or self._stored[name].layout)

    def converted(self, source: Stored, layout: Layout) -> Stored:
        if source.layout == layout:
            return source
        if (source, layout) not in self._conversions:
            result = self._conversions[source, layout] = Stored.new(layout)
            self.append(convert_step(source, result, self._threads))
        return self._conversions[source, layout]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._graph.types[name].shape
