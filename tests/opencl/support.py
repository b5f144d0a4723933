"""Each program takes PoCL half a second to build, so the tests share what they can."""

from functools import cache

import torch
from torch import nn

import cocolab
from cocolab.graph import capture
from tests.support import with_patterns


def on_device(model, x, **flags):
    return cocolab.compile(model, x, target="opencl", **flags)


def actions_of(fast, kind):
    return [action for action in fast._build.runs.actions if isinstance(action, kind)]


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
