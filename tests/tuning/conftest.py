import pytest

from cocolab.runtime.executor import Executor
from cocolab.tuning import stopwatch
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
