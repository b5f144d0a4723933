import math
from dataclasses import replace

import numpy as np
import pytest

from cocolab.compiler.flags import Flags
from cocolab.kernels.builder import Builder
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


def stand_in(real, monkeypatch, **changes):
    host, opaque = target_named("host"), Builder.opaque
    alike = replace(host, lanes=real.lanes, registers=real.registers, **changes)
    monkeypatch.setattr(Flags, "machine", alike)

    def opaque_if_it_fits(b, value):  # a wider vector has no register to be held in
        return value if getattr(value.type, "count", 1) > host.lanes else opaque(b, value)

    monkeypatch.setattr(Builder, "opaque", opaque_if_it_fits)


@pytest.fixture(params=TARGET_NAMES[1:])
def target(request, monkeypatch):
    """Each target's name. One that this machine lacks is stood in for by its lanes and
    schedules, which LLVM then spells in the host's instructions."""
    real = target_named(request.param)
    if not real.runs_here:
        stand_in(real, monkeypatch)
    return request.param


@pytest.fixture(params=["avx2", "avx512", "avx2-vnni", "neon", "neon-dot"])
def dot_target(request, monkeypatch):
    """One that this machine lacks is stood in for by its lanes, slots and signs, in plain IR."""
    real = target_named(request.param)
    if not real.runs_here:
        stand_in(real, monkeypatch, dot=replace(real.dot, instruction="portable"))
    return request.param


@pytest.fixture
def kernels_alone(monkeypatch):
    """Every layer is rounded, and every input reaches it, even one that saturates."""
    monkeypatch.setattr("cocolab.compiler.calibration.comparison.TOLERANCE", math.inf)
    monkeypatch.setattr("cocolab.compiler.calibration.gains.STRENGTHS", ())
    monkeypatch.setattr("cocolab.compiler.cpu.backend.guards_for", lambda *_: {})
