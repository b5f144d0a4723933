"""The batches of a training run, any of which can be had again when the run resumes."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count as count_from

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from cocolab.batches import Batch, batches, count, source_of
from cocolab.errors import InputError
from cocolab.support.progress import track

BATCH = 64


class Batches:
    """Gives each step's batch, with the random generators seeded for that step.

    So transforms, augmentation and dropout repeat, and a checkpoint needs no generator's state.
    """

    def __init__(self, data: object, size: int | None, seed: int, device: torch.device) -> None:
        self._data, self._seed, self._device = source_of(data, named=True), seed, device
        is_loader = isinstance(self._data, DataLoader)
        if is_loader and size not in (None, self._data.batch_size):
            raise InputError("A DataLoader makes its own batches. Leave batch_size out.")
        self._size = sys.maxsize if is_loader else size or BATCH
        self._samples = None if is_loader else count(self._data)
        self.per_epoch = self._count_batches()

    def starting_at(self, step: int) -> Iterator[Batch]:
        first, skipped = divmod(step, self.per_epoch)
        for epoch in count_from(first):
            self._reseed(epoch, 0)
            read = self._in_order if self._samples is None else self._shuffled
            yield from read(epoch, skipped if epoch == first else 0)

    def _shuffled(self, epoch: int, skipped: int) -> Iterator[Batch]:
        # The few samples left over would make a noisy step. They are others in each epoch.
        order = torch.randperm(len(self._data)).split(self._size)
        for index in range(skipped, self.per_epoch):
            self._reseed(epoch, index + 1)
            yield next(batches(Subset(self._data, order[index].tolist()), self._size, named=True))

    def _in_order(self, epoch: int, skipped: int) -> Iterator[Batch]:
        """Reads a loader or a stream from its start, since it cannot skip, and drops `skipped`."""
        stream = batches(self._data, self._size, named=True)
        for index in range(self.per_epoch):
            self._reseed(epoch, index + 1)
            if (batch := next(stream, None)) is None:
                raise InputError("The data was shorter when it was read again. Give a Dataset.")
            if index >= skipped:
                yield batch

    def _count_batches(self) -> int:
        if self._samples is not None:
            return max(1, self._samples // self._size)
        if isinstance(self._data, DataLoader):
            with suppress(TypeError):  # it wraps a stream
                return max(1, len(self._data))
        stream = batches(self._data, self._size, named=True)
        return sum(1 for _ in track(stream, "Counting batches"))

    def _reseed(self, *place: int) -> None:
        seed = int(np.random.SeedSequence([self._seed, *place]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        (torch.default_generator if self._device.type == "cpu" else torch).manual_seed(seed)


@contextmanager
def private_generators(device: torch.device) -> Iterator[None]:
    """Restores, when the block ends, every generator that `Batches` seeds."""
    pythons, numpys = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
