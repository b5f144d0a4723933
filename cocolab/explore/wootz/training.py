"""Pre-trains blocks and fine-tunes whole networks. Each worker is sent one trainer, once."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.errors import InputError
from cocolab.explore.wootz.network import Network, State, merged
from cocolab.explore.wootz.space import Block, Configuration, Piece, pieces_of
from cocolab.measure.metrics import Metric, direction_of
from cocolab.measure.quality import accuracy_of, apply_metric
from cocolab.pruning.admm.devices import denormals_flushed
from cocolab.pruning.admm.losses import Loss, total_loss
from cocolab.pruning.muon import Muon
from cocolab.support.progress import checkpoint

STATISTICS_SAMPLES = 1024  # from which BatchNorm's statistics are taken when training ends


class Schedule(NamedTuple):
    steps: int
    rate: float  # Muon's, at first; it falls to zero


class Trained(NamedTuple):
    state: State
    seconds: float  # of processor time
    first_score: float = math.nan
    score: float = math.nan  # of `state`: as tuned, or as assembled if that is better
    first_seconds: float = 0.0  # for the first score


@dataclass(frozen=True)
class WootzTrainer:
    """Holds all that training needs, so that no result depends on the worker or on other work."""

    network: Network
    inherited: dict[Piece, State]
    training: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    batch_size: int
    pretraining: Schedule
    tuning: Schedule
    loss: Loss | None
    metric: Metric | None
    seed: int
    threads: int

    def pretrain(self, blocks: Sequence[Block]) -> list[Trained]:
        """Trains each block to give what the dense modules give, from what they are given.

        One pass of the dense network teaches them all, and they share its time.
        """
        network, modules = self.network, self.network.modules
        with self._timed() as seconds:
            states = (merged(self.inherited[piece] for piece in block) for block in blocks)
            students = [_Student(network, state, self.pretraining) for state in states]
            for inputs, _ in self._batches(self.pretraining.steps):
                with torch.no_grad():
                    dense = network.run({}, inputs)
                for block, student in zip(blocks, students, strict=True):
                    span = [piece.module for piece in block]
                    source, result = modules[span[0]].source, modules[span[-1]].result
                    outputs = network.run(student.state, dense[source], span, training=True)
                    student.train_step(functional.mse_loss(outputs[result], dense[result]))
            for inputs, momentum in self._statistics_batches(self.pretraining):
                with torch.no_grad():
                    dense = network.run({}, inputs)
                for block, student in zip(blocks, students, strict=True):
                    span = [piece.module for piece in block]
                    student.update_statistics(dense[modules[span[0]].source], span, momentum)
            return [
                Trained(_detached(student.state), seconds() / len(blocks)) for student in students
            ]

    def trial(
        self, configuration: Configuration, blocks: Sequence[State], floor: float = -math.inf
    ) -> Trained:
        """Assemble a network from these blocks and inherited weights, and fine-tune it whole.

        It stays as assembled if tuning makes it no better. One that starts below `floor` is given
        up; for a loss, that is compared with the negative of its score.
        """
        state = merged([self.assembled(configuration), *blocks])
        with self._timed() as seconds:
            first_score, first_seconds = self._score(state), seconds()
        direction = direction_of(self.metric)
        if direction * first_score < floor:
            return Trained({}, 0.0, first_score, math.nan, first_seconds)
        with self._timed() as seconds:
            student = _Student(self.network, state, self.tuning)
            for inputs, labels in self._batches(self.tuning.steps):
                outputs = self.network.run(student.state, inputs, training=True)
                student.train_step(
                    total_loss(outputs[self.network.result], labels, None, self.loss)
                )
            for inputs, momentum in self._statistics_batches(self.tuning):
                student.update_statistics(inputs, (), momentum)
            score, kept = self._score(student.state), student.state
            if math.isnan(score) or direction * score < direction * first_score:
                score, kept = first_score, state
            return Trained(_detached(kept), seconds(), first_score, score, first_seconds)

    def assembled(self, configuration: Configuration) -> State:
        return merged(
            [self.network.dense, *map(self.inherited.__getitem__, pieces_of(configuration))]
        )

    def dense_score(self) -> float:
        with self._timed():
            return self._score({})

    @torch.no_grad()
    def _score(self, state: State) -> float:
        (inputs, labels), size = self.validation, self.batch_size
        # The graph is for one size of batch, so the last is filled up from the start.
        order = torch.arange(len(inputs) + -len(inputs) % size) % len(inputs)
        parts = (
            self.network.run(state, _channels_last(inputs[rows])) for rows in order.split(size)
        )
        outputs = torch.cat([part[self.network.result] for part in parts])[: len(inputs)]
        if self.metric is None:
            return accuracy_of([(outputs, labels)]).value
        return apply_metric(self.metric, outputs, labels)

    def _batches(self, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        (inputs, labels), rng = self.training, torch.Generator().manual_seed(self.seed)
        order = torch.zeros(0, dtype=torch.int64)
        for _ in range(steps):
            checkpoint()
            while len(order) < self.batch_size:
                order = torch.cat([order, torch.randperm(len(inputs), generator=rng)])
            rows, order = order[: self.batch_size], order[self.batch_size :]
            yield _channels_last(inputs[rows]), labels[rows]

    def _statistics_batches(self, schedule: Schedule) -> Iterator[tuple[Tensor, float]]:
        """Yields inputs, each with the momentum that leaves BatchNorm with the mean over all.

        An average that is kept during training lags behind the weights.
        """
        if schedule.steps and any(node.op == "batch_norm" for node in self.network.nodes):
            count = math.ceil(min(len(self.training[0]), STATISTICS_SAMPLES) / self.batch_size)
            for number, (inputs, _) in enumerate(self._batches(count), start=1):
                yield inputs, 1 / number

    @contextmanager
    def _timed(self) -> Iterator[Callable[[], float]]:
        """Sets torch up for training, and gives a clock of processor time.

        The number of threads changes the last bits of torch's sums, so it is fixed.
        """
        usual, start = torch.get_num_threads(), time.process_time()
        torch.set_num_threads(self.threads)
        try:
            with denormals_flushed(), torch.enable_grad():
                yield lambda: time.process_time() - start
        finally:
            torch.set_num_threads(usual)


class _Student:
    """A copy of some tensors that is being trained, and keeps its zeros."""

    def __init__(self, network: Network, state: State, schedule: Schedule) -> None:
        self.state = {
            name: _channels_last(tensor.detach()).clone() for name, tensor in state.items()
        }
        trained = [t.requires_grad_() for n, t in self.state.items() if n in network.trainable]
        weights = (self.state[name] for name in network.weights & state.keys() & network.trainable)
        self._zeros = [(weight, weight == 0) for weight in weights if not weight.all()]
        self._network = network
        self._optimiser = Muon(trained, schedule.rate) if trained else None
        self._rates = (schedule.rate * (1 - n / schedule.steps) for n in range(schedule.steps))

    def train_step(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise InputError(f"The loss is {loss.item()}. Check the data, or lower the rate.")
        if self._optimiser is None:  # the user has frozen all of it
            return
        self._optimiser.zero_grad()
        loss.backward()
        for weight, zeros in self._zeros:
            if weight.grad is not None:  # it may serve only a second output
                weight.grad.masked_fill_(zeros, 0)
        self._optimiser.param_groups[0]["lr"] = next(self._rates)
        self._optimiser.step()
        for weight, zeros in self._zeros:
            weight.detach().masked_fill_(zeros, 0)

    @torch.no_grad()
    def update_statistics(self, inputs: Tensor, modules: Sequence[int], momentum: float) -> None:
        """Move BatchNorm's statistics towards this batch's."""
        self._network.run(self.state, inputs, modules, training=True, momentum=momentum)


def _detached(state: State) -> State:
    return {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}


def _channels_last(tensor: Tensor) -> Tensor:
    """Lays pictures and filters out channels-last, in which torch's convolutions are quickest."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
