"""Each program takes PoCL half a second to build, so the tests share what they can."""

from functools import cache

import torch
from torch import nn

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.compiler.opencl.backend import OpenCl
from cocolab.compiler.opencl.device import chosen_device
from cocolab.compiler.opencl.runner import DevicePlan, Runner
from cocolab.compiler.opencl.tasks import Task
from cocolab.compiler.stages import optimise
from cocolab.graph import capture
from tests.support import with_patterns


def on_device(model, x, **flags):
    return cocolab.compile(model, x, target="opencl", **flags)


def actions_of(fast, kind):
    return [action for action in fast.build.runs.actions if isinstance(action, kind)]


def lowered(model, inputs, **given):
    """The network's one task, and a function that runs it with any launch."""
    flags, device = Flags(target="opencl", **given), chosen_device()
    graph = optimise(capture(model, inputs), flags)
    lowering = OpenCl(flags).lower(graph)
    (task,) = (item for item in lowering.program if isinstance(item, Task))

    def run(launch):
        actions = tuple(launch if item is task else item for item in lowering.program)
        runner = Runner(DevicePlan(device, lowering.program.numbers, actions), graph.output_names)
        values = dict(zip((source.name for source in graph.inputs), inputs, strict=True))
        return runner.run(graph.constants | values)[next(iter(graph.output_names))]

    return task, run


@cache
def small():
    """A network of one program, its graph, and an input."""
    torch.manual_seed(0)
    model = with_patterns(nn.Sequential(nn.Conv2d(5, 7, 3, padding=1), nn.ReLU()), count=2)
    x = torch.randn(1, 5, 9, 11)
    return model, capture(model, x), x


def pruned_as(storage, layer, keep=0.5):
    if storage == "fkw":
        return with_patterns(layer, count=2, keep=keep)
    height = {"block": 4, "csr": 1}.get(storage)
    if height:
        kept = torch.rand_like(layer.weight[::height]) < keep
        layer.weight.data *= kept.repeat_interleave(height, dim=0)[: len(layer.weight)]
    return layer.eval()
