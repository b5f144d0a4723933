"""The methods that run a sparse layer by the direct method, as if it had another format."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from cocolab.kernels.convolution.direct_method import DirectMethod, default_schedule, is_predicted
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Options, Problem, Turn, Work
from cocolab.kernels.kernel import BUSY_SUMS, Step
from cocolab.kernels.targets import Target
from cocolab.storage import Csr, Dense, Storage
from cocolab.storage.caching import once_for_each_weight

_DIRECT = DirectMethod()
_HOPELESS = 1 / 3  # below this density, a dense kernel is not worth a trial


class ReformattedMethod(Method):
    """It stores the layer anew as `form`, and leaves the rest to the direct method."""

    generator, cost_guides_search, is_substitute = _DIRECT.generator, True, True
    form: ClassVar[type[Storage]]

    def reformatted(self, layer: Layer) -> Layer:
        return replace(layer, storage=self.form.kind, patterns=())

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        tiles = _DIRECT.tiles(self.reformatted(layer), target)
        return (replace(tile, method=self.name) for tile in tiles)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        return _DIRECT.cost(self.reformatted(layer), schedule)

    def schedule(self, problem: Problem) -> Schedule:
        usual = default_schedule(self.reformatted(problem.layer), problem.target)
        return replace(usual, method=self.name)

    def time(self, problem: Problem) -> float:
        return _DIRECT.time(self._restated(problem))

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        return _DIRECT.options(self._restated(problem), tile, chosen)

    def tiled(self, layer: Layer) -> tuple[int, int]:
        return layer.walked

    def writes_codes(self, layer: Layer, width: int) -> bool:
        return _DIRECT.writes_codes(layer, width)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        stored = _stored_as(storage, self.form)
        return _DIRECT.steps(self.reformatted(layer), stored, operands)

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        return _DIRECT.work(self.reformatted(layer), schedule)

    def turn(self, layer: Layer, schedule: Schedule) -> Turn:
        return _DIRECT.turn(self.reformatted(layer), schedule)

    def _restated(self, problem: Problem) -> Problem:
        return replace(problem, layer=self.reformatted(problem.layer))


class TapsMethod(ReformattedMethod):
    """It runs a pattern layer's weights one by one, in one long loop.

    The end of each short pattern loop is a branch that the processor may predict wrongly. One loop
    over single weights shares no loads, and has one such branch.
    """

    name, form = "taps", Csr

    def suits(self, layer: Layer) -> bool:
        return bool(layer.patterns)

    def beats(self, other: Method, problem: Problem) -> bool:
        """With few registers, few loads are shared, so a mispredicted loop is enough."""
        if problem.target.registers > 2 * BUSY_SUMS:
            return super().beats(other, problem)
        return not is_predicted(problem.layer, problem.target)


class WithZerosMethod(ReformattedMethod):
    """It multiplies the zeros too, where skipping them would cost more than it saves."""

    name, form = "with_zeros", Dense

    def suits(self, layer: Layer) -> bool:
        return not layer.is_dense and layer.kept >= _HOPELESS * math.prod(layer.weight)

    def reformatted(self, layer: Layer) -> Layer:
        return replace(super().reformatted(layer), kept=math.prod(layer.weight))


@once_for_each_weight
def _stored_as(storage: Storage, form: type[Storage]) -> Storage:
    return form.from_dense(storage.to_dense())
