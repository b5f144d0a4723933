"""Sequences of tensors, which are Python lists here. An optional value is itself, or None."""

from typing import Any

import torch
from torch import Tensor

from cocolab.graph.calls.references.registry import ints, reference


@reference("SequenceEmpty", ignores=("dtype",))
def sequence_empty() -> list[Tensor]:
    return []


@reference("SequenceConstruct")
def sequence_construct(inputs: list[Tensor]) -> list[Tensor]:
    return list(inputs)


@reference("SequenceLength")
def sequence_length(input_sequence: list[Tensor]) -> Tensor:
    return torch.tensor(len(input_sequence))


@reference("SequenceAt")
def sequence_at(input_sequence: list[Tensor], position: Tensor) -> Tensor:
    return input_sequence[int(position)]


@reference("SequenceInsert")
def sequence_insert(
    input_sequence: list[Tensor], tensor: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    place = len(input_sequence) if position is None else int(position)
    if abs(place) > len(input_sequence):
        raise IndexError(f"position {place} is outside a sequence of {len(input_sequence)}")
    return [*input_sequence[:place], tensor, *input_sequence[place:]]


@reference("SequenceErase")
def sequence_erase(input_sequence: list[Tensor], position: Tensor | int = -1) -> list[Tensor]:
    kept = list(input_sequence)
    del kept[int(position)]
    return kept


@reference("SplitToSequence")
def split_to_sequence(
    x: Tensor, axis: int, keepdims: int, split: Tensor | None = None
) -> list[Tensor]:
    if split is None:
        return [part.unsqueeze(axis) if keepdims else part for part in x.unbind(axis)]
    return list(x.split(ints(split) if split.dim() else int(split), axis))


@reference("ConcatFromSequence")
def concat_from_sequence(input_sequence: list[Tensor], axis: int, new_axis: int) -> Tensor:
    return torch.stack(input_sequence, axis) if new_axis else torch.cat(input_sequence, axis)


@reference("OptionalHasElement")
def optional_has_element(x: Any = None) -> Tensor:
    return torch.tensor(x is not None)


@reference("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    return x
