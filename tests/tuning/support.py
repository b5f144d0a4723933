import torch
from torch import nn

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.compiler.stages import lower
from cocolab.graph import capture
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.layout import Grid
from tests.support import assert_matches

STEP_SECONDS = 0.01
LANES = Flags().machine.lanes
# Grids that the compiler does not choose for `square`, though they waste no lanes on it.
WIDE, TALL, WIDE_TILE = Grid(cols=LANES), Grid(rows=LANES), (LANES, 1)


class Machine:
    """Stands in for the module `time`. By default it likes a 1x1 layer's input to be packed."""

    def __init__(self):
        self.now, self.own_share, self.reference_seconds = 0.0, 1.0, 1e-4
        self.cost = lambda kernel, company: 0.5 if kernel.packed else 1.0

    def perf_counter(self):
        return self.now

    def thread_time(self):
        return self.now * self.own_share

    def ran(self, kernels):
        for kernel in kernels:
            is_layer = isinstance(kernel, Convolution)
            self.now += (
                STEP_SECONDS * self.cost(kernel, kernels) if is_layer else self.reference_seconds
            )


def pointwise(layers=1):
    """Small enough to have few schedules. By default they read their input in place."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in range(layers))).eval()
    return model, torch.randn(1, 2, 2, 2)


def tuned(seconds=4, layers=1, **flags):
    return cocolab.compile(*pointwise(layers), tune=seconds, threads=1, simplify=False, **flags)


def square(seconds, layers=1, **flags):
    model, example = pointwise(layers)[0], torch.randn(1, 2, LANES, LANES)
    network = cocolab.compile(
        model, example, tune=seconds, simplify=False, **{"threads": 1} | flags
    )
    assert_matches(network(example), model(example))
    return network


def schedule_of(network):
    return network.layers[0].schedule


def tasks_of(model, example, **given):
    flags = Flags(**{"threads": 1} | given)
    lowering = lower(capture(model, example), flags, scheduler=lambda task: task.default)
    return list(lowering.tasks.values())
