"""The settings of the method "admm", and its report of each step."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from cocolab.errors import InputError
from cocolab.pruning.admm.constraints import RHO, checked_rho
from cocolab.pruning.admm.devices import usable_device
from cocolab.pruning.admm.losses import Loss
from cocolab.pruning.admm.optimisers import OPTIMISERS
from cocolab.support.options import is_finite_number, refuse_unknown, shown, whole_number

MOST_EPOCHS = 10**6


class Report(NamedTuple):
    """The progress and the loss of one training step."""

    step: int  # from 1 to `steps`
    steps: int
    phase: Literal["admm", "retraining"]
    loss: float  # without the penalty
    accuracy: float | None  # on the batch, if its labels are classes
    residual: float  # |W - Z| / |W|, which is 0 in retraining


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of the method "admm"."""

    epochs: float = 2  # in all
    admm_share: float = 0.5  # of the steps, before the hard prune; 0 prunes by magnitude
    rho: tuple[float, float] = RHO  # the penalty's first and last strength
    batch_size: int | None = None  # None is 64, or a DataLoader's own
    loss: Loss | None = None  # f(outputs, labels); None is cross-entropy or squared error
    optimiser: str | Callable[[list[Tensor]], Optimizer] | None = None  # None is "adam"
    distil: bool = False  # unlabelled data always does
    augment: Callable[[Any], Any] | None = None  # of a batch of inputs
    device: str | torch.device = "cpu"
    bfloat16: bool | None = None  # None uses it where it is faster, but not for recurrent layers
    seed: int = 0
    checkpoint: str | PathLike[str] | None = None
    report: Callable[[Report], object] | None = None

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, what: str) -> None:
            if not holds:
                raise InputError(f"{name} must be {what}, not {shown(getattr(self, name))}.")

        is_length = is_finite_number(self.epochs) and 0 < self.epochs <= MOST_EPOCHS
        require("epochs", is_length, f"a number above 0 and at most {MOST_EPOCHS:,}")
        share = self.admm_share
        require("admm_share", is_finite_number(share) and 0 <= share <= 1, "a number from 0 to 1")
        checked_rho(self.rho)
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size, 1, sys.maxsize)
        whole_number("seed", self.seed, 0, 2**64 - 1)
        require("distil", isinstance(self.distil, bool), "True or False")
        require("bfloat16", isinstance(self.bfloat16, bool | None), "True, False or None")
        require("checkpoint", isinstance(self.checkpoint, str | PathLike | None), "a path")
        for name, form in {
            "loss": "f(outputs, labels)",
            "optimiser": "f(parameters) that makes an optimiser",
            "augment": "f(inputs)",
            "report": "f(report)",
        }.items():
            function = getattr(self, name)
            if name == "optimiser" and isinstance(function, str):
                refuse_unknown([function], OPTIMISERS, "optimiser")
            else:
                require(name, function is None or callable(function), f"a function {form}")
        usable_device(self.device)
