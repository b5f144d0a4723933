"""Turns a user's data into the inputs that int8 is calibrated on, and finds their ranges."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cocolab.batches import batches
from cocolab.calibration_data import as_samples, at_size, main_input
from cocolab.compiler.passes.quantise.ranges import InputRange
from cocolab.errors import InputError
from cocolab.graph import Graph, Ref, TensorType

Inputs = dict[str, Tensor]

SAMPLES = 128
# A value is an outlier if it is so many times what this share of the samples stay within.
_FAR, _MOST_SAMPLES = 4, 0.9
_MOST_CHANNELS = 4096  # that get a range each
_MOST_SIZES = 3  # of pictures, since each needs a trace of its own


def inputs_from(
    data: Any, trace: Graph, example: Sequence[TensorType], limit: int = SAMPLES
) -> list[Inputs]:
    """Cut the data into batches like the example, which may be the only size the network takes."""
    # Only of pictures is it sure that the first axis is the batch's. Others are taken whole.
    is_picture = len(example) == 1 and len(example[0].shape) == 4
    data = as_samples(data, example=torch.empty(example[0].shape) if is_picture else None)
    given = batches(data, 1, limit=limit, named=True)
    samples = [_by_name(batch.inputs, trace, example) for batch in given]
    if is_picture:
        samples = list(_in_few_sizes(samples, example[0].shape[1:]))
    return list(_stacked(_without_outliers(samples), example[0].shape))


def input_ranges(given: list[Inputs]) -> Iterator[tuple[str, InputRange]]:
    """Find the range of each input that holds floats, with its name. NaN is passed over."""
    for name, first in given[0].items():
        tensors = [torch.atleast_1d(inputs[name]) for inputs in given if inputs[name].numel()]
        if not first.is_floating_point() or not tensors:
            continue
        axis = 1 if first.ndim == 4 else -1
        sides = {x.shape[axis] for x in tensors}
        channels = max(sides) if len(sides) == 1 and max(sides) <= _MOST_CHANNELS else 1
        rows = [x.float().movedim(axis, 0).reshape(channels, -1).numpy() for x in tensors]
        ends = (end.reduce([end.reduce(x, axis=1) for x in rows]) for end in (np.fmin, np.fmax))
        low, high = (np.where(np.isnan(end), 0, end) for end in ends)
        yield name, InputRange(axis, tuple(low.tolist()), tuple(high.tolist()))


def _in_few_sizes(samples: list[Inputs], usual: tuple[int, ...]) -> Iterator[Inputs]:
    """Bring pictures to the example's size, but for those of the first few other sizes."""
    kept = {usual}
    for sample in samples:
        ((name, x),) = sample.items()
        if len(kept) < _MOST_SIZES:
            kept.add(tuple(x.shape))
        is_alike = x.ndim == len(usual) and len(x) == usual[0] and x.numel()
        yield {name: at_size(x, usual)} if is_alike and x.shape not in kept else sample


def _without_outliers(samples: list[Inputs]) -> list[Inputs]:
    """Leave out fill values such as -9999, which would stretch the range of every layer."""
    is_ordinary = np.ones(len(samples), bool)
    for name in (name for name, x in samples[0].items() if x.is_floating_point()):
        peaks = np.array([_peak(sample[name]) for sample in samples])
        if peaks.any():
            usual = np.quantile(peaks[peaks > 0], _MOST_SAMPLES, method="lower")
            is_ordinary &= peaks <= _FAR * usual
    return [sample for sample, keep in zip(samples, is_ordinary, strict=True) if keep] or samples


def _peak(x: Tensor) -> float:
    return float(x.abs().nan_to_num(0, 0).max()) if x.numel() else 0.0


def _stacked(given: Iterable[Inputs], shape: tuple[int, ...]) -> Iterator[Inputs]:
    samples, size = iter(given), max((*shape[:1], 1))
    for first in samples:
        if next(iter(first.values())).ndim == len(shape):  # a sample is a whole input
            yield first
            continue
        group = [first, *islice(samples, size - 1)]
        for _, alike in groupby(group, lambda sample: [x.shape for x in sample.values()]):
            full = list(islice(cycle(alike), size))
            yield {name: torch.stack([sample[name] for sample in full]) for name in first}


def _by_name(batch: Tensor | Inputs, trace: Graph, example: Sequence[TensorType]) -> Inputs:
    """Return a batch's one sample, under the graph's names and in the example's kind of float."""
    keywords = {ref.name: key for key, ref in trace.signature[1].items() if isinstance(ref, Ref)}
    keys = {each.name: keywords.get(each.name, each.name.lstrip("%")) for each in trace.inputs}
    if isinstance(batch, dict) and len(keys) == 1 and batch.keys().isdisjoint(keys.values()):
        batch = main_input(batch)
    if isinstance(batch, Tensor) and len(keys) == 1:
        batch = dict.fromkeys(keys.values(), batch)
    if isinstance(batch, Tensor) or not batch.keys() >= set(keys.values()):
        raise InputError(
            f"The network's inputs are {list(keys.values())}, so data must be a dict of tensors "
            "with those keys, or samples that each are one."
        )
    sample = {}
    for (name, key), kind in zip(keys.items(), example, strict=True):
        x = batch[key][0].detach()
        are_floats = x.is_floating_point() and kind.dtype.is_floating_point
        sample[name] = x.to("cpu", kind.dtype if are_floats else x.dtype, copy=True)
    return sample
