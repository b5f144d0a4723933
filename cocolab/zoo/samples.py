"""The datasets that `load_dataset` gives. Each sample is made when it is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

Transform = Callable[[Any], Any]


@dataclass(eq=False, repr=False)
class Samples(Dataset):
    """(input, label) pairs, or bare inputs if there are no labels.

    Every part can be pickled, so a DataLoader's workers can take it on any system.
    """

    name: str
    stored: Sequence[Any] | np.ndarray
    read: Callable[[Any], Any]  # From what is stored to what the transform takes.
    transform: Transform | None
    labels: Sequence[Any] | None = None
    # Class names whose indices are only a guess from their sorted order. `evaluate` checks
    # that there are as many as the network has outputs.
    sorted_classes: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: int) -> Any:
        sample = self.read(self.stored[index])
        if self.transform is not None:
            sample = self.transform(sample)
        return sample if self.labels is None else (sample, self.labels[index])

    def __repr__(self) -> str:
        kind = "unlabelled" if self.labels is None else "labelled"
        return f"<{self.name}: {len(self):,} {kind} samples>"


def from_pixels(
    name: str, pixels: np.ndarray, labels: Sequence[Any] | None, transform: Transform
) -> Samples:
    """Pictures held as bytes, shaped (count, height, width) or (count, height, width, 3)."""
    return Samples(name, pixels, Image.fromarray, transform, labels)


def from_inputs(
    name: str, inputs: np.ndarray, labels: Sequence[Any] | None, transform: Transform | None
) -> Samples:
    """Arrays that are already what a network takes."""
    return Samples(name, inputs, torch.tensor, transform, labels)
