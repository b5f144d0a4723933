"""Times for a search that are in step with the work, so that it chooses alike on any machine."""

from contextlib import contextmanager

import pytest

from cocolab.explore.budget import accelerating
from cocolab.explore.budget.measured_latency import MeasuredLatency
from cocolab.explore.budget.space import FAMILIES
from cocolab.measure.timing import Timing

PRICES = {"float32": 1e-6, "int8": 5e-7}  # ms for each FLOP


def row_times(timer, network):
    return [(row.name, row.flops * PRICES[row.precision]) for row in network.build.rows]


def race(timer, *networks, rounds=1):
    return [Timing((sum(ms for _, ms in row_times(timer, each)),)) for each in networks]


@contextmanager
def priced_by_work(*families):
    """The search tries only the families of these names, at two rates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MeasuredLatency, "_row_times", row_times)
        patch.setattr(MeasuredLatency, "race", race)
        patch.setattr(MeasuredLatency, "profiles", 1)
        patch.setattr(accelerating, "SHARES", (0.25, 0.75))
        patch.setattr(accelerating, "FAMILIES", [f for f in FAMILIES if f.name in families])
        yield
