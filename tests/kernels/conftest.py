import math
from dataclasses import replace

import numpy as np
import pytest

from cocolab.compiler.flags import Flags
from cocolab.kernels.targets import TARGET_NAMES, target_named
from cocolab.runtime.executor import Workspace


@pytest.fixture(autouse=True)
def _poisoned_arena(monkeypatch):
    """A kernel that uses memory that nobody wrote then gives NaN, not a lucky zero."""
    clean = Workspace.__init__

    def poisoned(self, *arguments):
        clean(self, *arguments)
        self.memory.view(np.float32)[:] = np.nan

    monkeypatch.setattr(Workspace, "__init__", poisoned)


@pytest.fixture(params=TARGET_NAMES[1:])
def target(request, monkeypatch):
    """Each target's name. One that this machine lacks is stood in for by its lanes and
    schedules, which LLVM then spells in the host's instructions."""
    real = target_named(request.param)
    if not real.runs_here:
        alike = replace(target_named("host"), lanes=real.lanes, registers=real.registers)
        monkeypatch.setattr(Flags, "machine", alike)
    return request.param


@pytest.fixture(params=["avx2", "avx512", "avx2-vnni", "neon", "neon-dot"])
def dot_target(request, monkeypatch):
    """One that this machine lacks is stood in for by its lanes, slots and signs, in plain IR."""
    real = target_named(request.param)
    if not real.runs_here:
        sizes = {"lanes": real.lanes, "registers": real.registers}
        dot = replace(real.dot, instruction="portable")
        monkeypatch.setattr(Flags, "machine", replace(target_named("host"), dot=dot, **sizes))
    return request.param


@pytest.fixture
def kernels_alone(monkeypatch):
    """Every layer is rounded, and every input reaches it, even one that saturates."""
    monkeypatch.setattr("cocolab.compiler.calibration.comparison.TOLERANCE", math.inf)
    monkeypatch.setattr("cocolab.compiler.calibration.gains.STRENGTHS", ())
    monkeypatch.setattr("cocolab.compiler.cpu.backend.guards_for", lambda *_: {})
