"""One way to walk through data, in whichever form the caller has it."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Number
from operator import itemgetter
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset

from cocolab.errors import InputError
from cocolab.support.options import whole_number
from cocolab.support.torch_private import pytree

FORMS = "a Dataset, a DataLoader, a tensor of inputs or an (inputs, labels) pair"
POOL = 2048


class Batch(NamedTuple):
    """Samples stacked along the first axis. Unlabelled data has `None` for labels."""

    inputs: Any  # a tensor; or a dict of them by keyword, for a caller who takes `named` inputs
    labels: Tensor | None


def batches(
    data: Any, size: int = 64, *, limit: int | None = None, named: bool = False
) -> Iterator[Batch]:
    """The data in order, in batches of at most `size` samples, and at most `limit` in all.

    A limit takes evenly spaced samples, because data is often sorted by class. A DataLoader or
    a stream cannot skip, and gives its first ones. With `named`, a dict of tensors may stand
    wherever a tensor of inputs does.
    """
    size = whole_number("The batch size", size, 1, sys.maxsize)
    limit = sys.maxsize if limit is None else whole_number("limit", limit, 1, sys.maxsize)
    source = source_of(data, named=named)
    if isinstance(source, DataLoader):
        return _some(_from_loader(source, size, limit), named)
    if not has_index(source):
        return _some(_stacked(islice(source, limit), size), named)
    taken = min(limit, len(source))
    return _some(_stacked((source[i * len(source) // taken] for i in range(taken)), size), named)


def pooled(data: Any, limit: int | None) -> Any:
    """The samples that calibration draws from: `POOL` evenly spaced ones, or `limit` if more.

    So whatever number it can afford, a check of the pool covers them, and need not read a million.
    """
    source, size = source_of(data, named=True), pool_size(limit)
    if not has_index(source) or len(source) <= size:
        return source
    return Subset(source, [i * len(source) // size for i in range(size)])


def pool_size(limit: int | None) -> int:
    return POOL if limit is None else max(POOL, whole_number("samples", limit, 1, sys.maxsize))


def first_sample(data: Any, *, named: bool = False) -> Batch:
    """A batch of one, with its input on the CPU, to serve as an example."""
    inputs, labels = next(batches(data, 1, limit=1, named=named))
    return Batch(pytree.tree_map(Tensor.cpu, inputs), labels)


def count(data: Any) -> int | None:
    """How many samples the data holds, or `None` if only reading it would tell."""
    source = source_of(data)
    if not isinstance(source, DataLoader):
        return len(source) if has_index(source) else None
    if source.batch_size is None or not has_index(source.dataset):
        return None
    sampler: Any = source.sampler
    if not hasattr(sampler, "__len__"):
        return None
    return len(source) * source.batch_size if source.drop_last else len(sampler)


def source_of(data: Any, *, named: bool = False) -> Any:
    """The data as a DataLoader, or as samples to index or to iterate over."""
    if isinstance(data, str | bytes | PathLike):
        raise InputError(f"Data must be {FORMS}. To read {data!r}, call cocolab.load_dataset.")
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and is_array(data[1])
    if named and isinstance(data[0] if is_pair else data, Mapping):
        inputs, labels = _whole_batch(data)
        stack: Any = StackDataset  # its types ask for datasets, but tensors serve as those
        return stack(**inputs) if labels is None else stack(stack(**inputs), labels)
    if is_array(data) or _is_pair_of_arrays(data):
        return TensorDataset(*(part for part in _whole_batch(data) if part is not None))
    if isinstance(data, Mapping) or not (has_index(data) or isinstance(data, Iterable)):
        raise InputError(f"Data must be {FORMS}, not {type(data).__name__}.")
    return data


def in_fixed_order(data: Any) -> Any:
    """The data, with any shuffling made the same on every pass and in every process.

    Otherwise two settings would see different samples, and saved rows would not be found again.
    """
    if not (isinstance(data, DataLoader) and data.batch_size):
        return data
    if not hasattr(data.sampler, "generator"):
        return data
    sampler: Any = copy.copy(data.sampler)
    sampler.generator = torch.Generator().manual_seed(0)
    kept = ("collate_fn", "drop_last", "num_workers", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(data, name) for name in kept}
    return DataLoader(data.dataset, data.batch_size, sampler=list(sampler), **options)


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_pair_of_arrays(data: Any) -> bool:
    if not (isinstance(data, tuple | list) and len(data) == 2 and is_array(data[0])):
        return False
    # A list of two arrays of one shape is two samples.
    return isinstance(data, tuple) or getattr(data[1], "shape", None) != data[0].shape


def has_index(data: Any) -> bool:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexed and not isinstance(data, IterableDataset)


def _from_loader(loader: DataLoader, size: int, limit: int) -> Iterator[Batch]:
    for item in loader:
        inputs, labels = _whole_batch(item)
        samples = len(pytree.tree_leaves(inputs)[0])
        for start in range(0, min(samples, limit), size):
            part = itemgetter(slice(start, min(start + size, limit)))
            yield Batch(pytree.tree_map(part, inputs), None if labels is None else part(labels))
        limit -= samples
        if limit <= 0:
            return


def _stacked(samples: Iterable[Any], size: int) -> Iterator[Batch]:
    parts = map(_parts, samples)
    while group := list(islice(parts, size)):
        inputs = _stack([inputs for inputs, _ in group], "inputs")
        labels = [label for _, label in group if label is not None]
        if labels and len(labels) != len(group):
            raise InputError("Some samples have a label and some have none. Label all or none.")
        yield Batch(inputs, _stack(labels, "labels") if labels else None)


def _stack(tensors: Sequence[Any], what: str) -> Any:
    if any(isinstance(each, dict) for each in tensors):
        if not all(isinstance(each, dict) and each.keys() == tensors[0].keys() for each in tensors):
            raise InputError("The samples differ in their keywords. Give each the same ones.")
        return {name: _stack([each[name] for each in tensors], what) for name in tensors[0]}
    shapes = sorted({tuple(tensor.shape) for tensor in tensors})
    if len(shapes) > 1:
        raise InputError(
            f"The {what} differ in shape, {shapes[0]} and {shapes[-1]}. Bring them to one size."
        )
    return torch.stack(list(tensors))


def _whole_batch(item: Any) -> Batch:
    inputs, labels = _parts(item)
    first, *others = pytree.tree_leaves(inputs)
    if first.ndim == 0:
        raise InputError("The inputs are a single number. Stack samples along the first axis.")
    if any(other.shape[:1] != first.shape[:1] for other in others):
        raise InputError(f"The inputs {list(inputs)} differ in their number of samples.")
    if labels is not None and labels.shape[:1] != first.shape[:1]:
        raise InputError(
            f"There are {len(first)} inputs, but the labels have shape {tuple(labels.shape)}. "
            "Give one label for each input."
        )
    return Batch(inputs, labels)


def _parts(item: Any) -> tuple[Any, Tensor | None]:
    """The input and the label of one sample, or of one batch."""
    inputs, *rest = item if isinstance(item, tuple | list) and item else [item]
    if len(rest) > 1:
        raise InputError(f"A sample must be an input or (input, label), not {len(item)} values.")
    labelled = bool(rest) and rest[0] is not None
    if isinstance(inputs, Mapping) and inputs:
        inputs = {name: to_tensor(value, f"The input {name!r}") for name, value in inputs.items()}
    else:
        inputs = to_tensor(inputs, "An input")
    return inputs, to_tensor(rest[0], "A label") if labelled else None


def to_tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    problem = f"{what} must be a tensor, an array or a number, not {type(value).__name__}"
    if not isinstance(value, np.ndarray | np.generic | Number | list | tuple):
        raise InputError(f"{problem}. Give the dataset a transform that converts it.")
    try:
        # torch takes only writable arrays whose strides run forwards.
        tensor = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{problem} of text, objects or uneven rows.") from error
    # numpy's default float is twice as wide as any network expects.
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _some(found: Iterator[Batch], named: bool) -> Iterator[Batch]:
    first = next(found, None)
    if first is None:
        raise InputError("The data is empty. Give at least one sample.")
    if isinstance(first.inputs, dict) and not named:
        raise InputError("An input must be a tensor here, not dict. Give one of its tensors.")
    yield first
    yield from found
