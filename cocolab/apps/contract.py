"""What an application knows of a network: what it takes, and what it gives."""

import os
from dataclasses import dataclass, replace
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
# The channels that a network may take, and give.
_CHANNELS = {
    "style": [(3, 3)],
    "colour": [(1, 2), (1, 3), (3, 2), (3, 3)],
    "super-resolution": [(1, 1), (3, 3)],
}


@dataclass(frozen=True)
class Contract:
    network: nn.Module
    takes: int  # channels
    gives: int
    zoom: int
    white: float
    only_size: Size | None  # if it takes no other


def network_from(name: str, model: Model | None, *, pruned: bool) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if model is None:
        return weights.read(weights.BUNDLED / f"{name}.safetensors", name, pruned=pruned)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is a module or the path of a file, not {type(model).__name__}.")
    path = Path(model).expanduser()
    if path.suffix.lower() == ".safetensors":
        return weights.read(path, name, pruned=pruned)
    if path.suffix.lower() == ".coco":
        contents = coco_file.read(path)
        card = replace(contents.card, input_shape=contents.example[0].shape[1:])
        return attach(contents.traces[0].bind(contents.example).to_module(), card)
    return load_model(model)


def contract_of(name: str, network: nn.Module, white: float) -> Contract:
    """Found by trying it: on any size, and failing that on the one that its file states."""
    stated = (describe(network).input_shape or ())[1:]
    trials = [_PROBES, *([((stated[0], stated[1]),)] if len(stated) == 2 else [])]
    failure: Exception | None = None
    for sizes in trials:
        for takes in (3, 1):
            try:
                with torch.no_grad():
                    results = [network(torch.zeros(1, takes, *size)) for size in sizes]
            except RUN_ERRORS as error:
                failure = failure or error
                continue
            gives, zoom = _read_result(name, takes, sizes[0], results[0])
            if (takes, gives) in _CHANNELS[name]:
                only_size = None if sizes is _PROBES else sizes[0]
                return Contract(network, takes, gives, zoom, white, only_size)
            failure = InputError(f"it turns {takes} channels into {gives}")
    choices = " or ".join(f"{takes} into {gives}" for takes, gives in _CHANNELS[name])
    raise InputError(
        f"A network for {name} takes pictures as [1, channels, height, width], and turns "
        f"{choices} channels. This one does not: {failure}"
    )


def _read_result(name: str, takes: int, size: Size, result: object) -> tuple[int, int]:
    if not isinstance(result, Tensor) or result.ndim != 4:
        shown = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(f"A network for {name} gives one picture, but this one gives {shown}.")
    if name != "super-resolution":
        return result.shape[1], 1
    zoom = result.shape[2] // size[0]
    if result.shape[2:] != (zoom * size[0], zoom * size[1]):
        raise InputError(
            f"A network for {name} multiplies both sides by a whole number, but this one turns "
            f"{list(size)} into {list(result.shape[2:])}."
        )
    return result.shape[1], zoom
