"""Checks each kind of kernel against torch, on every target that this machine can run."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cocolab.compiler import compile
from cocolab.compiler.opencl.device import DeviceError, chosen_device
from cocolab.errors import CocolabWarning, Error
from cocolab.explore.study.validation import tolerance_for
from cocolab.graph import capture
from cocolab.kernels.targets import TARGET_NAMES, target_named
from cocolab.measure.agreement import TOLERANCE, relative_error
from cocolab.pruning import Recipe, prune
from cocolab.support.progress import track

_SETTINGS: dict[str, dict[str, Any]] = {
    "pattern kernels": {"storage": "fkw"},
    "block kernels": {"storage": "block"},
    "CSR kernels": {"storage": "csr"},
    "dense kernels": {"storage": "dense"},
    "every optimisation off": dict.fromkeys(("reorder", "reuse_loads", "fuse", "simplify"), False),
}
# A driver is slow to build kernels. With this storage, the network has block and dense ones too.
_ON_A_DEVICE: dict[str, dict[str, Any]] = {
    precision: {"storage": "fkw", "precision": precision} for precision in ("float32", "float16")
}


class Check(NamedTuple):
    target: str
    subject: str
    error: float
    tolerance: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class _EveryLayer(nn.Module):
    """A network with one of each layer that has a kernel, at sizes that fill no vector evenly."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 13, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(13, 22, 3, 2, 1), nn.BatchNorm2d(22))
        self.shortcut = nn.Conv2d(13, 22, 1, 2)
        self.tail = nn.Sequential(nn.Conv2d(22, 19, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Linear(114, 21))

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.stem(pictures)
        return self.head(self.tail((self.body(features) + self.shortcut(features)).relu()))


def run_checks() -> Iterator[Check]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        pictures = torch.randn(2, 1, 61, 123)
        network = prune(_EveryLayer().eval(), Recipe(connectivity=2, pointwise=2), example=pictures)
        wanted, graph = network(pictures), capture(network, pictures)
    targets = [name for name in TARGET_NAMES if target_named(name).runs_here]
    cases = [(target, *setting) for target in targets for setting in _SETTINGS.items()]
    cases.append(("host", "plain Numba kernels", {"vectorize": False}))
    with suppress(DeviceError):
        chosen_device()
        cases += [("opencl", *setting) for setting in _ON_A_DEVICE.items()]
    for target, subject, flags in track(cases, "Checking"):
        try:
            answer = compile(graph, pictures, target=target, **flags)(pictures)
            error = relative_error(answer, wanted)
        except Error as failure:  # the other checks still have their worth
            warnings.warn(str(failure), CocolabWarning, stacklevel=1)
            error = math.inf
        yield Check(target, subject, error, tolerance_for(flags.get("precision", "float32")))
