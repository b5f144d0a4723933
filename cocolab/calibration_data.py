"""Finds a network's inputs in data that was made for training it.

Such data comes in batches, and with file names, indices and boxes beside the inputs. Calibration
reads none of those, so they are left out here, and `batches` can read what remains.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cocolab.batches import Batch, has_index, in_fixed_order, is_array, to_tensor
from cocolab.errors import InputError
from cocolab.support.copying import true_copy
from cocolab.support.torch_private import pytree

# What a dict calls its input, and what it calls the things that never are one.
USUAL_NAMES = {"image", "images", "img", "input", "input_ids", "inputs", "pixel_values", "x"}
NO_INPUTS = {"id", "idx", "index", "label", "labels", "target", "targets"}
MOST_COLUMNS = 5  # in a batch: inputs, labels, indices and so on


def as_samples(data: Any, model: object = None, example: Any = None) -> Any:
    """The data as inputs or (input, label) pairs. Data that has such a form comes back as it is.

    The `model` says which keys of a dict it takes. It, or an `example` of its input, tells a list
    of batches from one of samples. With neither, only a DataLoader is taken to give batches.
    """
    network = _Network(model, example)
    if isinstance(data, Iterator):
        return _from_iterator(data, network)
    if is_array(data) or isinstance(data, str | bytes) or hasattr(data, "for_network"):
        return data
    if _is_one_batch(data, network):
        reader = _Reader(network.keywords, in_batches=True)
        is_plain = _is_plain(data, replace(reader, in_batches=False).read(data))
        return data if is_plain else list(reader.samples([data]))
    if not (first := _first_item(data)):
        return data
    reader = _reader_for(data, first[0], network)
    is_loader = isinstance(data, DataLoader)
    is_like_a_pair = isinstance(data, tuple | list) and len(data) == 2 and is_array(first[0])
    is_plain = _is_plain(first[0], reader.read(first[0])) and not is_like_a_pair
    if is_plain and reader.in_batches == is_loader:
        return data
    if reader.in_batches and isinstance(data, tuple | list):
        return list(reader.samples(data))
    if has_index(data) and not reader.in_batches:
        return _Indexed(data, reader)
    return _Streamed(in_fixed_order(data), reader)


def main_input(sample: Mapping[str, Any]) -> Any:
    """The input of a network that takes just one: that with a usual name, or the most axes."""
    ranks = {name: _rank(value) for name, value in sample.items()}
    usual = [name for name in sample if name in USUAL_NAMES]
    found = usual or [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(found) > 1:
        raise InputError(
            f"A sample has {' and '.join(map(repr, found))}, and any of them could be the "
            "network's input. Give that one alone, or name it as the network's argument."
        )
    return sample[found[0]]


def at_size(sample: Tensor, shape: Sequence[int]) -> Tensor:
    """Cuts out the middle, or mirrors the edges. Unlike resizing, that keeps the scale."""
    for axis, (own, wanted) in enumerate(zip(sample.shape, shape, strict=True)):
        if own != wanted:
            places = (torch.arange(wanted) + (own - wanted) // 2) % (2 * own)
            sample = sample.index_select(axis, places.minimum(2 * own - 1 - places))
    return sample


@dataclass(frozen=True)
class _Keywords:
    """The arguments of a `forward`. By default, it is known only to take keywords."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    first: str | None = None  # the one that a bare tensor goes to
    takes_any: bool = True

    def inputs_in(self, sample: Mapping[str, Any]) -> Any:
        """The tensors that the network takes: bare if that is one, and otherwise by keyword."""
        tensors = {
            name: tensor
            for name, value in sample.items()
            if name in self.required or name not in NO_INPUTS
            if (tensor := _numbers_in(value)) is not None
        }
        for name in (name for name in self.names if name not in (*tensors, *NO_INPUTS)):
            if sample.get(name) is not None:  # the network would miss it
                to_tensor(sample[name], f"The input {name!r}")
        if not tensors:
            raise InputError(
                f"A sample has no input that is a tensor among {list(sample)!s:.200}. Give the "
                "dataset a transform that converts it."
            )
        named = {name: tensor for name, tensor in tensors.items() if name in self.names}
        if not named.keys() >= set(self.required):
            return main_input(tensors) if self.required == (self.first,) else tensors
        if self.first and not named:
            return main_input(tensors)
        taken = tensors if self.takes_any else named
        return taken[self.first] if self.first and list(taken) == [self.first] else taken


@dataclass(frozen=True)
class _Network:
    model: object
    example: Any

    @property
    def keywords(self) -> _Keywords:
        if not isinstance(self.model, nn.Module):
            return _Keywords()
        every = inspect.signature(self.model.forward).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return _Keywords(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            first=next((p.name for p in named if p.kind != p.KEYWORD_ONLY), None),
            takes_any=any(p.kind == p.VAR_KEYWORD for p in every),
        )

    def takes_as_batch(self, inputs: Any) -> bool:
        if is_array(self.example) and isinstance(inputs, Tensor):
            return inputs.ndim == self.example.ndim
        tables = [x for x in pytree.tree_leaves(inputs) if x.ndim > 1]
        # Language models run on ids of nearly any shape, but one text has only one axis.
        are_texts = any(x.ndim == 2 and x.dtype in (torch.int32, torch.int64) for x in tables)
        if not tables or (not are_texts and self.takes_as_sample(inputs)):
            return False
        return self._runs(pytree.tree_map(lambda x: torch.atleast_1d(x)[:1], inputs))

    def takes_as_sample(self, inputs: Any) -> bool:
        if is_array(self.example) and isinstance(inputs, Tensor):
            return inputs.ndim == self.example.ndim - 1
        return self._runs(pytree.tree_map(lambda x: x[None], inputs))

    def _runs(self, inputs: Any) -> bool:
        return isinstance(self.model, nn.Module) and failure_on(self.model, inputs) is None


def failure_on(model: nn.Module, inputs: Any) -> Exception | None:
    """What the network raises on this batch, if anything. It is left as it was."""
    weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    twin, like = true_copy(model, shared=weights), weights[0] if weights else torch.zeros(())
    inputs = pytree.tree_map(
        lambda x: x.to(like.device, like.dtype if x.is_floating_point() else x.dtype, copy=True),
        inputs,
    )
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            twin(**inputs) if isinstance(inputs, dict) else twin(inputs)
    except Exception as error:  # the user's code may refuse in any way
        return error
    return None


@dataclass(frozen=True)
class _Reader:
    """Takes the data's items apart. They are all samples, or all batches."""

    keywords: _Keywords
    in_batches: bool = False
    keys: frozenset[str] | None = None  # of the first item's dict

    def read(self, item: Any) -> Batch:
        """An item's inputs, and its labels if it is a pair. Of more, any might be the label."""
        inputs, *rest = item if isinstance(item, tuple | list) and item else [item]
        if isinstance(inputs, Mapping) and inputs:
            if self.keys is not None and inputs.keys() != self.keys:
                raise InputError("The samples differ in their keywords. Give each the same ones.")
            inputs = self.keywords.inputs_in(inputs)
        if not (isinstance(inputs, dict) and inputs):
            inputs = _ragged(inputs) or to_tensor(inputs, "An input")
        labels = _numbers_in(rest[0]) if len(rest) == 1 else None
        if not isinstance(labels, Tensor):
            return Batch(inputs, None)
        # A detector's loader may give one table of all the boxes in a batch.
        fits = not self.in_batches or labels.shape[:1] == (len(self._rows(inputs)),)
        return Batch(inputs, labels if fits else None)

    def samples(self, items: Iterable[Any]) -> Iterator[Batch]:
        for inputs, labels in map(self.read, items):
            if not self.in_batches:
                yield Batch(inputs, labels)
                continue
            yield from map(Batch, self._rows(inputs), repeat(None) if labels is None else labels)

    def _rows(self, inputs: Any) -> list[Any]:
        """The samples of a batch. A dict's tables of another length are no part of them."""
        if not isinstance(inputs, dict):
            return list(inputs if isinstance(inputs, list) else torch.atleast_1d(inputs))
        columns = {name: self._rows(value) for name, value in inputs.items()}
        count = len(columns[max(inputs, key=lambda name: _rank(inputs[name]))])
        whole = {name: column for name, column in columns.items() if len(column) == count}
        if not (columns.keys() - whole.keys()).isdisjoint(self.keywords.names):
            raise InputError(f"The inputs {list(inputs)} differ in their number of samples.")
        return [{name: column[n] for name, column in whole.items()} for n in range(count)]


@dataclass(frozen=True, eq=False)
class _Indexed(Dataset[Batch]):
    data: Any
    reader: _Reader

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, number: int) -> Batch:
        return self.reader.read(self.data[number])


@dataclass(frozen=True, eq=False)
class _Streamed(IterableDataset[Batch]):
    data: Any
    reader: _Reader

    def __iter__(self) -> Iterator[Batch]:
        return self.reader.samples(self.data)


def _from_iterator(data: Iterator[Any], network: _Network) -> Iterator[Batch]:
    for first in islice(data, 1):
        yield from _reader_for(data, first, network).samples(chain([first], data))


def _first_item(data: Any) -> list[Any]:
    """A list of the first item, which is empty if the data has none, or is no data at all."""
    with torch.random.fork_rng(devices=[]):  # a DataLoader draws from the global generator
        if has_index(data):
            return [data[0]] if len(data) else []
        return list(islice(data, 1)) if isinstance(data, Iterable) else []


def _reader_for(data: Any, first: Any, network: _Network) -> _Reader:
    given = first[0] if isinstance(first, tuple | list) and first else first
    keys = frozenset(given) if isinstance(given, Mapping) else None
    reader = _Reader(network.keywords, keys=keys)
    inputs = reader.read(first).inputs
    if isinstance(data, DataLoader) or isinstance(inputs, list):
        return replace(reader, in_batches=True)
    is_dataset = isinstance(data, Dataset) and has_index(data)  # which gives samples
    return replace(reader, in_batches=not is_dataset and network.takes_as_batch(inputs))


def _is_one_batch(data: Any, network: _Network) -> bool:
    """Whether it is inputs and what comes with them, rather than a row of like items."""
    if not (isinstance(data, tuple | list) and data):
        return isinstance(data, Mapping)
    if len(data) > MOST_COLUMNS:
        return False
    first, last = data[0], data[-1]
    if not is_array(first):
        return len(data) == 2 and isinstance(first, Mapping) and not isinstance(last, Mapping)
    if not all(is_array(each) and each.ndim == first.ndim for each in data):
        return True
    if len(data) != 2 or first.shape[:1] != last.shape[:1]:
        return False
    are_samples = (network.takes_as_sample(to_tensor(each, "An input")) for each in data)
    return isinstance(data, tuple) or (first.shape != last.shape and not all(are_samples))


def _is_plain(item: Any, found: Batch) -> bool:
    """Whether `batches` reads the same in the item."""
    given, *rest = item if isinstance(item, tuple | list) else [item]
    if isinstance(given, Mapping):
        is_same = isinstance(found.inputs, dict) and given.keys() == found.inputs.keys()
    else:
        is_same = isinstance(found.inputs, Tensor)
    return is_same and len(rest) == (found.labels is not None)


def _ragged(value: Any) -> list[Tensor] | None:
    """The pictures of a batch that was left as a list, since they may differ in size."""
    if isinstance(value, tuple | list) and value and all(is_array(x) and x.ndim > 1 for x in value):
        return [to_tensor(each, "An input") for each in value]
    return None


def _numbers_in(value: Any) -> Tensor | list[Tensor] | None:
    with contextlib.suppress(InputError):
        return _ragged(value) or to_tensor(value, "A value")
    return None


def _rank(inputs: Tensor | list[Tensor]) -> int:
    return inputs[0].ndim + 1 if isinstance(inputs, list) else inputs.ndim
