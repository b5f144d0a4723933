"""The method that runs a pattern layer's weights one by one, in one long loop.

The end of each short pattern loop is a branch that the processor may predict wrongly. One loop
over single weights shares no loads, and has one such branch. It is the direct method on CSR.
"""

from collections.abc import Iterator
from dataclasses import replace

from cocolab.kernels.convolution.direct_method import DirectMethod, default_schedule, is_predicted
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Options, Problem, Turn, Work
from cocolab.kernels.kernel import BUSY_SUMS, Step
from cocolab.kernels.targets import Target
from cocolab.storage import Csr, Storage


class TapsMethod(DirectMethod):
    name, is_substitute = "taps", True

    def suits(self, layer: Layer) -> bool:
        return bool(layer.patterns)

    def tiles(self, layer: Layer, target: Target) -> Iterator[Schedule]:
        return super().tiles(_as_csr(layer), target)

    def cost(self, layer: Layer, schedule: Schedule) -> float:
        return super().cost(_as_csr(layer), schedule)

    def schedule(self, problem: Problem) -> Schedule:
        return replace(default_schedule(_as_csr(problem.layer), problem.target), method=self.name)

    def beats(self, other: Method, problem: Problem) -> bool:
        """Whether pattern loops would be mispredicted, on too few registers to share many loads."""
        layer, target = problem.layer, problem.target
        if target.registers > 2 * BUSY_SUMS or other.time(problem) < self.time(problem):
            return False
        return not is_predicted(layer, target)

    def options(self, problem: Problem, tile: Schedule, chosen: Schedule) -> Options:
        return super().options(replace(problem, layer=_as_csr(problem.layer)), tile, chosen)

    def steps(self, layer: Layer, storage: Storage, operands: Operands) -> list[Step]:
        return super().steps(_as_csr(layer), Csr.from_dense(storage.to_dense()), operands)

    def work(self, layer: Layer, schedule: Schedule) -> Work:
        return super().work(_as_csr(layer), schedule)

    def turn(self, layer: Layer, schedule: Schedule) -> Turn:
        return super().turn(_as_csr(layer), schedule)


def _as_csr(layer: Layer) -> Layer:
    return replace(layer, storage=Csr.kind, patterns=())
