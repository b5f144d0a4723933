"""What a convolution method is: one way to compute a layer, with its schedules and their costs.

Costs are in the time of one vector multiply-add.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cocolab.graph.windows import Pair
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.epilogue import Activation, Epilogue, epilogue_arguments
from cocolab.kernels.kernel import USUAL_CHUNKS, Kernel, Step
from cocolab.kernels.layout import Stored
from cocolab.kernels.targets import Target
from cocolab.storage import Storage
from cocolab.support.options import Selection

Options = Mapping[str, Sequence[Any]]  # by field of `Schedule`


@dataclass(frozen=True, eq=False)
class Problem:
    """A layer that needs a schedule, with all that the choice may depend on."""

    layer: Layer
    storage: Storage
    target: Target
    threads: int
    methods: tuple[str, ...]  # the substitutes that the flags allow
    flags: Selection
    # Whether the input has to be converted first, for a method that cannot read any layout.
    is_in_other_tiles: bool = field(default=False, kw_only=True)

    @property
    def chunk_options(self) -> Sequence[int]:
        return (1, 2, 4, 8, USUAL_CHUNKS, 32) if self.threads > 1 else (USUAL_CHUNKS,)


class Operands(NamedTuple):
    """What a layer's steps need beside its weight."""

    bias: np.ndarray
    source: Stored
    result: Stored
    residual: Stored | None
    threads: int
    activation: Activation | None = None

    def epilogue(self, layer: Layer) -> Epilogue:
        return Epilogue.for_tensors(self.result, self.residual, self.activation, layer.rounding)

    def epilogue_arguments(self, layer: Layer) -> dict[str, Any]:
        return epilogue_arguments(
            layer.clamp, self.result, self.residual, self.activation, layer.rounding
        )


class Work(NamedTuple):
    """What inner loops do, in vectors."""

    loads: float  # of input
    multiply_adds: float


class Turn(NamedTuple):
    """What one turn of the innermost loop does, on average."""

    loads: float  # of input
    multiply_adds: int
    weights: int


class Method:
    """The base of all methods. Each is listed in `methods.METHODS`."""

    name: ClassVar[str]  # as `Schedule.method` holds it
    generator: ClassVar[type[Kernel]]
    is_int8: ClassVar[bool] = False
    # It only stands in for a format's own kernel, so that naming a format rules it out.
    is_substitute: ClassVar[bool] = False
    # It sums pixels that share no window. That needs `fast_math`, and a guard on the input.
    mixes_pixels: ClassVar[bool] = False
    # It can compute a layer whose weight is Winograd's U.
    takes_transformed: ClassVar[bool] = False
    # Its input's tiles need not match its result's.
    reads_any_layout: ClassVar[bool] = False
    # What `explain()` calls its kernel, if not by the format.
    shown_as: ClassVar[str] = ""
    # If its format does not tell its time: the share of a dense kernel's that no pruning saves,
    share_of_dense: ClassVar[float | None] = None
    # and what each stored weight adds, over a dense kernel's time for one.
    share_of_weight: ClassVar[float] = 0
    # The tuner's estimator takes `cost` as a feature.
    cost_guides_search: ClassVar[bool] = False

    def suits(self, layer: Layer) -> bool:
        """Whether it can compute the layer."""
        raise NotImplementedError

    def is_native(self, layer: Layer) -> bool:
        """Whether it is the own kernel of a layer that it suits, which no flag rules out."""
        return not self.is_substitute

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        """A legal schedule for each register tile that leaves room for its operands."""
        raise NotImplementedError

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        """A rough time, which ranks this method's tiles."""
        raise NotImplementedError

    def schedule(self, problem: Problem) -> Schedule:
        """The schedule that it takes without tuning."""
        layer = problem.layer
        return min(self.tiles(layer, problem.target), key=lambda tile: self.cost(layer, tile))

    def time(self, problem: Problem) -> float:
        """A rough time for that schedule, to compare with other methods'."""
        return self.cost(problem.layer, self.schedule(problem))

    def beats(self, other: "Method", problem: Problem) -> bool:
        return self.time(problem) < other.time(problem)

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        """The values that the tuner may try. A field that is not listed stays as in `tile`.

        A field's options may depend on those that come before it in `chosen`.
        """
        return {}

    def tiled(self, layer: Layer) -> Pair | None:
        """The outputs that register tiles are cut from, if `rows` and `cols` count outputs."""
        return layer.tile

    def writes_codes(self, layer: Layer, width: int) -> bool:
        """Whether it finishes so many neighbouring filters together, and so can fill a word."""
        return False

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        """The steps of a scheduled layer, for the first slice of the batch."""
        raise NotImplementedError

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        """What the inner loops do for one slice of the batch."""
        raise NotImplementedError

    def turn(self, layer: Layer, schedule: Schedule) -> Turn | None:
        """What they do for one entry, if they run over entries."""
        return None
