"""Pruning by training: ADMM, a hard prune, then retraining under the masks."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cocolab.errors import Error
from cocolab.pruning.admm import checkpoints
from cocolab.pruning.admm.batches import private_generators
from cocolab.pruning.admm.devices import denormals_flushed, uninterrupted
from cocolab.pruning.admm.settings import Training
from cocolab.pruning.admm.trainer import AdmmTrainer
from cocolab.pruning.analysis.advice import warn
from cocolab.pruning.jobs import Job
from cocolab.support.progress import track

SECONDS_BETWEEN_SAVES = 30


def by_admm(
    model: nn.Module, jobs: Sequence[Job], data: Any, example: Any, settings: Training
) -> None:
    """Prunes `model` in place by training it."""
    with private_generators(torch.device(settings.device)), denormals_flushed():
        trainer = AdmmTrainer(model, jobs, data, settings)
        if settings.checkpoint is None:
            _train(trainer, lambda: None)
        else:
            _train_resumably(trainer, Path(settings.checkpoint).expanduser())
        trainer.finish()
    model.load_state_dict(trainer.model.state_dict())


def _train_resumably(trainer: AdmmTrainer, path: Path) -> None:
    origin = trainer.origin()

    def save() -> None:
        """Writes the checkpoint, and only warns if it cannot: that must not end the work."""
        try:
            with uninterrupted():
                checkpoints.write(path, origin, trainer.state_dict())
        except Error as error:
            warn(f"The checkpoint keeps an earlier step, and the run is not affected. {error}")

    if path.exists():
        trainer.load_state_dict(checkpoints.read(path, origin))
    else:
        checkpoints.write(path, origin, trainer.state_dict())  # a bad path should fail now
    first = trainer.step
    try:
        _train(trainer, save)
    finally:
        if trainer.step > first and trainer.between_steps:
            save()


def _train(trainer: AdmmTrainer, save: Callable[[], None]) -> None:
    first, saved = trainer.step, time.monotonic()
    batches = trainer.batches.starting_at(first)
    for _ in track(range(first, trainer.steps), "Training"):
        report = trainer.train_step(next(batches))
        if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            save()
            saved = time.monotonic()
        if trainer.settings.report is not None:
            trainer.settings.report(report)
