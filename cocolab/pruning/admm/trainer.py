"""A training run's state, and one step of it."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.batches import Batch
from cocolab.errors import FormatError, InputError
from cocolab.pruning.admm.batches import Batches
from cocolab.pruning.admm.checkpoints import digest
from cocolab.pruning.admm.constraints import ROUNDS, Constraints
from cocolab.pruning.admm.devices import bfloat16_is_faster, uninterrupted, working_copy
from cocolab.pruning.admm.losses import batch_accuracy, networks_own_loss, total_loss
from cocolab.pruning.admm.optimisers import OPTIMISERS, rate_share
from cocolab.pruning.admm.settings import Report, Training
from cocolab.pruning.inputs import LABELS, count_samples, each, run, tensors_in
from cocolab.pruning.jobs import Job
from cocolab.pruning.statistics import MOST_BATCHES, refresh_statistics
from cocolab.pruning.zeros import hold_zeros
from cocolab.support.progress import track
from cocolab.support.torch_private import BatchNorm

SAVED = ("model", "optimiser", "constraints")


class AdmmTrainer:
    """Trains `model`, a copy of the dense network."""

    def __init__(
        self, dense: nn.Module, jobs: Sequence[Job], data: Any, settings: Training
    ) -> None:
        self.dense, self.settings, self.device = dense, settings, torch.device(settings.device)
        faster = bfloat16_is_faster(dense, self.device)
        self.bfloat16 = faster if settings.bfloat16 is None else settings.bfloat16
        self.batches = Batches(data, settings.batch_size, settings.seed, self.device)
        self.step, self.steps = 0, max(1, round(settings.epochs * self.batches.per_epoch))
        self.pruning_step = round(settings.admm_share * self.steps)
        self.rounds = max(1, min(ROUNDS, self.pruning_step))
        self.between_steps = True  # false while the state is half changed, and not fit to save

        inputs, labels = first = self._first_batch()
        imitates = settings.distil or (labels is None and not _has_own_loss(first))
        self.model = working_copy(dense, inputs)
        self.teacher = working_copy(dense, inputs) if imitates else None
        if not any(weight.requires_grad for weight in self.model.parameters()):
            self.model.requires_grad_()  # it was frozen for inference, not to spare some layers
        trained: list[Tensor] = [part for part in self.model.parameters() if part.requires_grad]
        make = settings.optimiser or "adam"
        self.optimiser = (OPTIMISERS[make] if isinstance(make, str) else make)(trained)
        self.hold = hold_zeros(self.model, self.optimiser)
        if isinstance(self.optimiser, torch.optim.LBFGS):
            raise InputError("LBFGS needs the same batch at every step. Give another optimiser.")
        self.rates = [float(group["lr"]) for group in self.optimiser.param_groups]
        self.constraints = Constraints(self.model, jobs, settings.rho, self.rounds)
        if self.pruning_step == 0:
            self._prune()

    def train_step(self, batch: Batch) -> Report:
        """Takes one step. If it raises, the state is that of before or after it, as `step` says."""
        statistics = [buffer.clone() for buffer in self.model.buffers()]
        try:
            loss, accuracy = self._find_gradients(self._prepared(batch))
            with uninterrupted():
                self.between_steps, statistics = False, []
                self._descend()
                self.between_steps = True
        finally:
            # BatchNorm has counted a batch that a resumed run would show it again.
            for buffer, before in zip(self.model.buffers(), statistics, strict=False):
                buffer.copy_(before)
        phase: Any = "admm" if self.step <= self.pruning_step else "retraining"
        return Report(self.step, self.steps, phase, loss, accuracy, self.constraints.residual)

    def finish(self) -> None:
        """Give BatchNorm the statistics of the final weights."""
        count = min(self.batches.per_epoch, MOST_BATCHES)
        some = track(islice(self.batches.starting_at(0), count), "Measuring BatchNorm", total=count)
        refresh_statistics(self.model, (self._prepared(batch).inputs for batch in some))

    def origin(self) -> dict[str, Any]:
        """Describes what decides the run, so that no other run resumes from its checkpoint.

        It is asked before the run starts. Functions are known by what they do.
        """
        settings, optimiser = self.settings, self.optimiser
        weights = self.dense.state_dict().values()
        batch, again = (self._first_batch() for _ in range(2))
        # Data that draws from a generator of its own is never the same twice.
        inputs, labels = tensors_in(batch.inputs), [] if batch.labels is None else [batch.labels]
        repeats = all(map(torch.equal, inputs, tensors_in(again.inputs)))
        # Options that are off are left out, so that a torch which adds one can still resume.
        options = [
            [name, value]
            for group in optimiser.param_groups
            for name, value in sorted(group.items())
            if isinstance(value, int | float | tuple) and value
        ]
        return {
            "seed": int(settings.seed),
            "batch_size or amount of data": [len(inputs[0]), self.batches.per_epoch],
            "epochs": self.steps,
            "admm_share": self.pruning_step,
            "rho": [float(rho) for rho in settings.rho],
            "distil": self.teacher is not None,
            "bfloat16": settings.bfloat16,
            "weights": digest(part for part in weights if isinstance(part, Tensor)),
            "recipe": digest(self.constraints.state_dict().values()),
            "optimiser": [type(optimiser).__name__, self.rates, options],
            "data or augment": repeats and digest(inputs + labels),
            "loss": repeats and float(self._loss(batch)[0]),
        }

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in SAVED}
        return {"step": self.step, **parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            self.step = range(self.steps + 1).index(state["step"])
            for name in SAVED:
                getattr(self, name).load_state_dict(state[name])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError("The checkpoint is damaged. Delete it to start again.") from error
        # The file has no layouts, and a fused optimiser takes its moments to have the weight's.
        for weight, moments in self.optimiser.state.items():
            for name, moment in moments.items():
                if isinstance(moment, Tensor) and moment.shape == weight.shape:
                    moments[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)
        if self.step >= self.pruning_step:
            self._hold_zeros()

    def _find_gradients(self, batch: Batch) -> tuple[float, float | None]:
        is_single = count_samples(batch.inputs) == 1
        for part in self.model.train().modules():
            if isinstance(part, BatchNorm) and is_single:
                part.eval()  # one sample has no spread
        self.model.zero_grad()
        with torch.enable_grad():
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
                loss, outputs = self._loss(batch)
            if not loss.isfinite():
                raise InputError(
                    f"The loss is {loss.item()} at step {self.step + 1}. Check the data for NaN, "
                    "or give an optimiser with a lower rate."
                )
            if not loss.requires_grad:
                raise InputError("The loss has no gradient. Compute it in torch, with no detach.")
            (loss + self.constraints.penalty()).backward()
        return loss.item(), batch_accuracy(outputs, batch.labels)

    def _loss(self, batch: Batch) -> tuple[Tensor, Any]:
        with torch.no_grad():
            dense = None if self.teacher is None else run(self.teacher, batch.inputs)
        outputs, labels, loss = run(self.model, batch.inputs), batch.labels, self.settings.loss
        if _has_own_loss(batch):
            labels, loss = batch.inputs[LABELS], loss or networks_own_loss
        return total_loss(outputs, labels, dense, loss), outputs

    def _descend(self) -> None:
        share = rate_share(self.step, self.pruning_step, self.steps)
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = share * rate
        self.optimiser.step()
        self.step += 1
        if self.step == self.pruning_step:
            self._prune()
        elif self.step < self.pruning_step and self._ends_a_round():
            self.constraints.update()

    def _ends_a_round(self) -> bool:
        return self.step * self.rounds % self.pruning_step < self.rounds

    def _prune(self) -> None:
        self.constraints.finish()
        self._hold_zeros()

    def _hold_zeros(self) -> None:
        self.hold.close()
        self.hold = hold_zeros(self.model, self.optimiser)

    def _first_batch(self) -> Batch:
        return self._prepared(next(self.batches.starting_at(0)))

    def _prepared(self, batch: Batch) -> Batch:
        def moved(tensor: Tensor) -> Tensor:
            is_half = tensor.dtype in (torch.float16, torch.bfloat16)
            return tensor.detach().to(self.device, torch.float32 if is_half else None)

        inputs = each(moved, batch.inputs)
        if self.settings.augment is not None:
            inputs = self.settings.augment(each(Tensor.clone, inputs))
            rows = {
                part.shape[:1] if isinstance(part, Tensor) else () for part in tensors_in(inputs)
            }
            if rows != {(count_samples(batch.inputs),)}:
                raise InputError("augment must give a tensor with a row for each input it gets.")
        labels = batch.labels
        return Batch(inputs, None if labels is None else labels.detach().to(self.device))


def _has_own_loss(batch: Batch) -> bool:
    """Whether the labels are among the inputs, so that the network computes the loss.

    Only it knows whether they are to be moved on by a token.
    """
    return batch.labels is None and isinstance(batch.inputs, dict) and LABELS in batch.inputs
