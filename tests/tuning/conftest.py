from dataclasses import replace

import pytest

from cocolab.runtime.executor import Executor
from cocolab.tuning import genetic, layout_search, stopwatch
from cocolab.tuning.network_timer import NetworkTimer
from tests.tuning.support import Machine


@pytest.fixture(autouse=True)
def _no_records_of_other_tests(tmp_path, monkeypatch):
    for module in ("records", "history"):
        monkeypatch.setattr(f"cocolab.tuning.{module}.cache_folder", lambda topic: tmp_path / topic)


@pytest.fixture
def machine(monkeypatch):
    """Kernels really run, but the tuner's clock moves only as this machine says."""
    machine, walk = Machine(), Executor.walk

    def timed_walk(executor, steps, workspace):
        walk(executor, steps, workspace)
        machine.ran([executor.plan.kernels[n] for n in executor.plan.steps[steps, 0]])

    monkeypatch.setattr(stopwatch, "time", machine)
    monkeypatch.setattr(Executor, "walk", timed_walk)
    return machine


@pytest.fixture
def paces(machine, monkeypatch):
    """For a grid, factors on the network's time in one run after another. The last one stays."""
    paces = {}

    class Paced(NetworkTimer):
        def __init__(self, network, threads):
            super().__init__(network, threads)
            self.grid = network.tasks[0].writes.grid

        def whole(self, stopwatch):
            left = paces.get(self.grid, [1])
            return super().whole(stopwatch) * (left.pop(0) if left[1:] else left[0])

    def only_packed(search, history):
        """Generating code for other schedules would be most of a test's time."""
        search._barren = genetic.PATIENCE
        return [replace(search.best, packed=True)]

    monkeypatch.setattr(genetic.Genetic, "generation", only_packed)
    monkeypatch.setattr(layout_search, "NetworkTimer", Paced)
    return paces
