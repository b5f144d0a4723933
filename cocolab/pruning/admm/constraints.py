"""The extended ADMM: draws weights towards their pruned form while a network trains.

Each weight W has a pruned copy Z and a scaled dual U. Training adds rho/2 |W - Z + U|^2 to the
loss, and now and then a round sets Z to the projection of W + U and moves U along W - Z. A scheme
projects on all its constraints at once, such as patterns and connectivity, so one pair (Z, U)
serves them all, and a kernel may change its pattern, or come back, in any round.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.pruning.jobs import Job
from cocolab.support.options import is_finite_number, shown, whole_number

RHO, ROUNDS = (0.002, 0.1), 20
# The textbook's step of 1 suits rounds that train to convergence. In short ones W lags, U piles up,
# and pruned and kept weights change places in every round.
DUAL_STEP = 0.25


class Constraint:
    """One layer's ADMM variables, in single precision whatever the weight's type."""

    def __init__(self, job: Job, weight: Tensor) -> None:
        self.job, self.weight = job, weight
        self.allowed = weight != 0  # what was pruned before stays pruned
        self.dual = torch.zeros_like(weight, dtype=torch.float32)
        self.target = self.projected(self.values)

    @property
    def values(self) -> Tensor:
        return self.weight.detach().float()

    def squared(self, values: Tensor) -> Tensor:
        """The squared length of values like the weight's, with each Winograd place at its gain."""
        return self.job.layer.weighted(values).square().sum()

    def mask(self, values: Tensor) -> Tensor:
        here = (values * self.allowed).cpu().contiguous()  # schemes use numpy
        if not here.square().isfinite().all():
            raise InputError(
                f"Layer {self.job.layer.name!r} has NaN or infinite weights. Lower the learning "
                "rate, or rho."
            )
        return self.job.mask(here, self.job.layer.energy(here)).to(values.device) & self.allowed

    def projected(self, values: Tensor) -> Tensor:
        return values * self.mask(values)

    def update(self, growth: float) -> None:
        self.weight.detach().masked_fill_(~self.allowed, 0)
        self.target.copy_(self.projected(self.values + self.dual))
        # U is the multiplier over rho, so it shrinks as rho grows.
        self.dual.add_(self.values - self.target, alpha=DUAL_STEP).div_(growth)


class Constraints:
    """The jobs' constraints on `model`, which may be a copy of the network they were made for."""

    def __init__(
        self,
        model: nn.Module,
        jobs: Sequence[Job],
        rho: tuple[float, float] = RHO,
        rounds: int = ROUNDS,
    ) -> None:
        self._rho = checked_rho(rho)
        self._rounds = whole_number("rounds", rounds, 1, sys.maxsize)
        keyed = {job.layer.keys[0]: job for job in jobs}
        self._layers = {
            key: Constraint(job, model.get_parameter(key)) for key, job in keyed.items()
        }
        self._round, self._finished = 0, False

    @property
    def rho(self) -> float:
        """The penalty's strength, which rises by the same factor in each round up to its last."""
        first, last = self._rho
        return first * (last / first) ** min(1, self._round / max(1, self._rounds - 1))

    @property
    def residual(self) -> float:
        """|W - Z| / |W| over the pruned layers. While it is large, `finish` costs accuracy."""
        if self._finished:
            return 0.0
        layers = self._layers.values()
        apart = sum(float(each.squared(each.values - each.target)) for each in layers)
        return apart and math.sqrt(apart / sum(float(each.squared(each.values)) for each in layers))

    def penalty(self) -> Tensor:
        """The term to add to the loss at every step. It is zero after `finish`."""
        layers = () if self._finished else self._layers.values()
        distances = (each.squared(each.weight - (each.target - each.dual)) for each in layers)
        return self.rho / 2 * sum(distances, torch.zeros(()))

    def update(self) -> None:
        """End a round: choose the masks anew, update the duals and raise rho."""
        if self._finished:
            return
        before = self.rho
        self._round += 1
        for layer in self._layers.values():
            layer.update(self.rho / before)

    def finish(self) -> None:
        """Prune the network in place. To train it further, call `cocolab.hold_zeros`."""
        for layer in self._layers.values():
            layer.weight.detach().masked_fill_(~layer.mask(layer.values), 0)
        self._finished = True

    def state_dict(self) -> dict[str, Tensor]:
        """Returns all that changes, as tensors to save beside the network's and the optimiser's."""
        counters = {"round": torch.tensor(self._round), "finished": torch.tensor(self._finished)}
        return counters | {
            f"{key}.{part}": getattr(layer, part)
            for key, layer in self._layers.items()
            for part in ("allowed", "target", "dual")
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        for key in (*own, *state):
            if key not in own or getattr(state.get(key), "shape", None) != own[key].shape:
                raise InputError(f"The state is of another network or recipe: {key!r} differs.")
        for key, tensor in own.items():
            tensor.copy_(state[key])
        self._round, self._finished = int(own["round"]), bool(own["finished"])


def checked_rho(rho: Any) -> tuple[float, float]:
    pair = isinstance(rho, tuple | list) and len(rho) == 2 and all(map(is_finite_number, rho))
    if not pair or not 0 < rho[0] <= rho[1]:
        raise InputError(f"rho must be (first, last), with 0 < first <= last, not {shown(rho)}.")
    return float(rho[0]), float(rho[1])
