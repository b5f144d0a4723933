"""Loads an application's network, and finds out what it takes and what it gives."""

import os
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from cocolab.apps import weights
from cocolab.compiler import coco_file
from cocolab.errors import InputError
from cocolab.graph.operators import RUN_ERRORS
from cocolab.zoo import describe, load_model
from cocolab.zoo.cards import attach

Size = tuple[int, int]
Model = nn.Module | str | os.PathLike[str]
_PROBES = (64, 96), (96, 64)
_MULTIPLES = 1, 2, 4, 8, 16, 32  # of a side; the probes' sides are multiples of them all
_REFUSALS = (*RUN_ERRORS, AssertionError)
# The channels that a network may take, and give.
_CHANNELS = {
    "style": [(3, 3)],
    "colour": [(1, 2), (1, 3), (3, 2), (3, 3)],
    "super-resolution": [(1, 1), (3, 3)],
}


@dataclass(frozen=True)
class NetworkSpec:
    """A network, with the channels, sizes and scale of its input and its output."""

    network: nn.Module
    takes: int  # channels
    gives: int
    zoom: int
    white: float
    only_size: Size | None = None  # if it takes no other
    multiple: int = 1  # of the sides that it takes: 16 for a U-Net that halves them four times


def is_trained_here(model: Model | None) -> bool:
    """Whether `model` stands for the bundled weights, or for those that `train` wrote."""
    is_path = isinstance(model, str | os.PathLike)
    return model is None or (is_path and Path(str(model)).suffix.lower() == weights.SUFFIX)


def network_from(name: str, model: Model | None, *, pruned: bool) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if model is None:
        return weights.read(weights.BUNDLED / f"{name}.safetensors", name, pruned=pruned)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is a module or the path of a file, not {type(model).__name__}.")
    path = Path(model).expanduser()
    if path.suffix.lower() == weights.SUFFIX:
        return weights.read(path, name, pruned=pruned)
    if path.suffix.lower() == ".coco":
        contents = coco_file.read(path)
        card = replace(contents.card, input_shape=contents.example[0].shape[1:])
        return attach(contents.traces[0].bind(contents.example).to_module(), card)
    return load_model(model)


def spec_of(name: str, network: nn.Module, white: float) -> NetworkSpec:
    """Finds a network's spec by trying it: on any size, or else on the one that its file states."""
    stated = (describe(network).input_shape or ())[1:]
    trials = [_PROBES, *([((stated[0], stated[1]),)] if len(stated) == 2 else [])]
    failure: Exception | None = None
    for sizes, takes in product(trials, (3, 1)):
        try:
            shapes = [_shape_given(name, network, takes, size) for size in sizes]
        except _REFUSALS as error:
            failure = error if isinstance(error, _UnsuitableError) else failure or error
            continue
        if len(trials) > 1 and len(set(shapes)) < len(shapes):  # it resizes all to its own size
            continue
        gives, height, _ = shapes[0]
        zoom = height // sizes[0][0] if name == "super-resolution" else 1
        if sizes is _PROBES:
            multiple = next(m for m in _MULTIPLES if _takes_multiples(name, network, takes, m))
            return NetworkSpec(network, takes, gives, zoom, white, multiple=multiple)
        return NetworkSpec(network, takes, gives, zoom, white, only_size=sizes[0])
    choices = " or ".join(f"{takes} into {gives}" for takes, gives in _CHANNELS[name])
    raise InputError(
        f"A network for {name} takes pictures as [1, channels, height, width], and turns "
        f"{choices} channels. This one does not: {failure}"
    )


class _UnsuitableError(InputError):
    """The network runs, but its result is not what the application needs."""


def _takes_multiples(name: str, network: nn.Module, takes: int, multiple: int) -> bool:
    try:
        _shape_given(name, network, takes, (64 + multiple, 64 + multiple))
    except _REFUSALS:
        return multiple == _MULTIPLES[-1]
    return True


def _shape_given(name: str, network: nn.Module, takes: int, size: Size) -> tuple[int, ...]:
    """Runs the network, and returns the channels, height and width of its result if they suit."""
    with torch.no_grad():
        result = network(torch.zeros(1, takes, *size))
    if not isinstance(result, Tensor) or result.ndim != 4:
        shown = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise _UnsuitableError(f"it gives {shown}, and a suitable one gives one picture.")
    _, gives, *sides = result.shape
    if (takes, gives) not in _CHANNELS[name]:
        raise _UnsuitableError(f"it turns {takes} channels into {gives}.")
    if name == "super-resolution" and sides != [sides[0] // size[0] * side for side in size]:
        raise _UnsuitableError(
            f"it turns {list(size)} into {sides}, but must multiply both sides by a whole number."
        )
    return gives, *sides
