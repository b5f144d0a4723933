"""Finds samples to calibrate on that are not among those that will be scored."""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from cocolab.batches import in_fixed_order
from cocolab.errors import InputError
from cocolab.pruning.calibration.samples import MOST_SAMPLES
from cocolab.zoo import load_dataset
from cocolab.zoo.data.classes import Classes
from cocolab.zoo.data.samples import Samples, Transform
from cocolab.zoo.data.split_names import NoSuchSplit

HELD_OUT_SHARE, MOST_HELD_OUT = 4, 1000
PROBES = 8


class Split(NamedTuple):
    calibration: Any
    scored: Any
    note: str  # where the calibration samples came from


def split_for_calibration(
    scored: Samples,
    source: str,
    calibration_source: str | None,
    model: object = None,
    **options: Any,
) -> Split:
    """Find data to calibrate on: a train split, or failing that a part of the data itself.

    `options` are those of `load_dataset`, and `model` settles what they leave open.
    """
    training = None
    if model is not None:
        scored = scored.for_network(model)
    if calibration_source is not None:
        training = calibration_data(calibration_source, model, **options)
    else:
        with contextlib.suppress(NoSuchSplit):
            training = load_dataset(source, _split_to_fit(source), **options)
            training = training if model is None else training.for_network(model)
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


def calibration_data(
    source: str, model: object, transform: Transform | None = None, classes: Classes | None = None
) -> Samples:
    """The train split, or all of undivided data. It has labels only if they are the network's."""

    def load(classes: Classes | None) -> Samples:
        with contextlib.suppress(NoSuchSplit):
            return load_dataset(source, _split_to_fit(source), transform=transform, classes=classes)
        return load_dataset(source, transform=transform, classes=classes)

    try:
        samples = load(classes)
    except InputError:  # Pictures of other classes, or of none, still serve to calibrate.
        samples = load(None).unlabelled()
    return samples if model is None else samples.for_network(model, labelled=False)


def repeatable(calibration: Any) -> Any:
    """Calibration data that gives the same samples each time it is read."""
    if isinstance(calibration, Iterator):
        return list(islice(calibration, MOST_SAMPLES))
    return in_fixed_order(calibration)


def _split_to_fit(source: str) -> str:
    """The split to calibrate on.

    The treebank's validation text is ample, and a twelfth of the training text to tokenize.
    """
    return "val" if source == "ptb" else "train"


def _same(one: Samples, other: Samples) -> bool:
    """Whether one set was named twice, perhaps by two paths."""

    def probes(data: Samples) -> list[bytes]:
        places = (number * len(data) // PROBES for number in range(PROBES))
        return [np.asarray(data.read(data.stored[place])).tobytes() for place in places]

    return len(one) == len(other) and probes(one) == probes(other)
