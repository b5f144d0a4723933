"""Finds samples to calibrate on that are not among those that will be scored."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from cocolab.batches import batches
from cocolab.errors import Error, InputError
from cocolab.zoo import load_dataset
from cocolab.zoo.samples import Samples

HELD_OUT_SHARE, MOST_HELD_OUT = 4, 1000


class Split(NamedTuple):
    calibration: Any
    scored: Any
    note: str  # where the calibration samples came from


def split_for_calibration(
    scored: Samples, source: str, calibration_source: str | None, **options: Any
) -> Split:
    """The train split of the calibration source, or of the data; failing that, a part of it."""
    training = None
    if calibration_source is not None:
        training = load_dataset(calibration_source, "train", transform=options.get("transform"))
    else:
        with contextlib.suppress(Error):
            training = load_dataset(source, "train", **options)
    if training is not None and not _same(training, scored):
        return Split(training, scored, training.name)
    if len(scored) < HELD_OUT_SHARE:
        raise InputError(
            f"{source} has too few samples to both calibrate and score. Give --calibration, "
            "or --method magnitude."
        )
    step = max(HELD_OUT_SHARE, len(scored) // MOST_HELD_OUT)
    held_out = range(0, len(scored), step)
    rest = [number for number in range(len(scored)) if number % step]
    note = f"{len(held_out):,} samples of {scored.name}, which are not scored"
    return Split(Subset(scored, held_out), Subset(scored, rest), note)


def _same(one: Samples, other: Samples) -> bool:
    """Data that is not divided is given whole for every split."""
    probes = (next(batches(data, 8, limit=8)).inputs for data in (one, other))
    return len(one) == len(other) and torch.equal(*probes)
