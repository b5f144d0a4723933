"""A device's program under construction, which knows where each value is."""

from collections import defaultdict
from collections.abc import Collection

from torch import Tensor

from cocolab.compiler.lowering import Program
from cocolab.compiler.opencl.buffers import NO_MARGIN, Buffer, Place
from cocolab.compiler.opencl.kernels.elementwise import map_launch
from cocolab.compiler.opencl.launch import Launch
from cocolab.compiler.opencl.precision import Numbers
from cocolab.compiler.opencl.runner import Download, Upload
from cocolab.compiler.opencl.tasks import Task
from cocolab.graph import Graph
from cocolab.graph.node import Shape
from cocolab.graph.windows import Padding


class DeviceProgram(Program[Launch | Task | Upload | Download]):
    """A program of launches and transfers."""

    def __init__(self, graph: Graph, in_torch: Collection[str], numbers: Numbers) -> None:
        super().__init__(graph)
        self.numbers = numbers
        self._places: dict[str, Place] = {}
        # Whoever writes a picture leaves the margin that its convolutions will want.
        self._margins: dict[str, Padding] = defaultdict(lambda: NO_MARGIN)
        for node in graph.nodes:
            if node.op == "conv2d" and node.name not in in_torch:
                sides = map(max, self._margins[node.inputs[0]], node.attrs["padding"])
                self._margins[node.inputs[0]] = tuple(sides)  # type: ignore[assignment]

    def is_step(self, item: object) -> bool:
        return isinstance(item, Launch | Task)

    def define(self, name: str, place: Place) -> None:
        self._places[name] = place

    def new(self, name: str) -> Place:
        self._places[name] = Buffer(self._graph.types[name].shape, self._margins[name]).place
        return self._places[name]

    def place(self, name: str) -> Place:
        if name not in self._places:
            self.append(Upload(name, self.new(name)))
            self._tensors_read.add(name)
        return self._places[name]

    def picture(self, name: str, padding: Padding = NO_MARGIN) -> Place:
        """The value with each row in one piece, inside a margin for this padding."""
        place = self.place(name)
        has_whole_rows = place.strides[-1] == 1 or place.shape[-1] == 1
        if not (has_whole_rows and place.has_margin(padding)):
            self.move(place, self.new(name))
        return self._places[name]

    def reshaped(self, name: str, shape: Shape) -> Place:
        place = self.place(name)
        try:
            return place.viewed(Tensor.view, shape)
        except RuntimeError:  # no strides can say it
            self.move(place, plain := Buffer(place.shape).place)
            return plain.viewed(Tensor.view, shape)

    def move(self, source: Place, result: Place) -> None:
        self.append(map_launch([], [source], result, self.numbers))

    def _fetch(self, name: str) -> None:
        self.append(Download(name, self._places[name]))
