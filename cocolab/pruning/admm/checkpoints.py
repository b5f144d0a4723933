"""A training run's file: safetensors, with the rest of the state as JSON in its header."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cocolab.errors import FileError, FormatError, InputError
from cocolab.support.files import write_whole

FORMAT, VERSION = "cocolab-training", 1


def write(path: Path, origin: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Writes a run's `state`, which may hold tensors, with its `origin` in plain values."""
    tensors: dict[str, Tensor] = {}
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "origin": json.dumps(origin),
        "state": json.dumps(_encoded(state, tensors)),
    }
    write_whole(path, save(tensors, header))


def read(path: Path, origin: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the saved state, and refuses it if the run that wrote it had another origin."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header["format"] != FORMAT:
                raise KeyError("format")
            version = header["version"]
            if version == str(VERSION):
                saved = dict(json.loads(header["origin"]))
                state = _decoded(json.loads(header["state"]), file)
    except OSError as error:
        raise FileError(f"Cannot read the checkpoint {path}: {error}") from error
    except (SafetensorError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(
            f"{path} is damaged, or is no training checkpoint. Delete it or give another path."
        ) from error
    if version != str(VERSION):
        raise FormatError(f"{path} is of version {version}, not {VERSION}. Upgrade cocolab.")
    for name, value in origin.items():
        if not _same(value, saved.get(name)):
            raise InputError(
                f"{path} is from another run: it differs in its {name}. Repeat the call that "
                "wrote it, or delete it, or give another path."
            )
    return state


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _same(ours: Any, theirs: Any) -> bool:
    """Compares plain values, loosely for floats, which another machine may round otherwise."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-9)
    if isinstance(ours, list | tuple) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours == theirs


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Turns state into JSON that keeps tuples and whole-number keys, and collects its tensors."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        # safetensors refuses tied and channels-last tensors.
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [_encoded([key, item], tensors) for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _encoded(list(value), tensors)}
    if isinstance(value, list):
        return [_encoded(item, tensors) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"A checkpoint holds tensors and plain values, but the state of the network or the "
        f"optimiser has a {type(value).__name__}. Leave checkpoint= out."
    )


def _decoded(value: Any, file: Any) -> Any:
    match value:
        case {"tensor": name}:
            return file.get_tensor(name).clone()  # or it would keep the file mapped
        case {"dict": pairs}:
            return dict(_decoded(pairs, file))
        case {"tuple": items}:
            return tuple(_decoded(items, file))
        case list():
            return [_decoded(item, file) for item in value]
    return value
