"""A training run's state, in one file that is replaced whole after each round."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from cocolab.errors import FormatError, InputError
from cocolab.support.files import make_folder, write_whole

FORMAT, VERSION = "cocolab.mlgo.checkpoint", 1
NAME = "checkpoint.safetensors"
_MEMORY = "memory."


class Checkpoint(NamedTuple):
    settings: dict[str, Any]  # which the run that goes on must share
    history: list[dict[str, Any]]
    questions: np.ndarray  # how many each training module raises
    start: np.ndarray  # this and the next two are weights
    last: np.ndarray
    best: np.ndarray
    memory: dict[str, np.ndarray]  # the learner's

    def save(self, folder: Path) -> None:
        arrays = {name: getattr(self, name) for name in self._fields[2:-1]}
        arrays |= {_MEMORY + name: array for name, array in self.memory.items()}
        notes = json.dumps({"version": VERSION, "settings": self.settings, "history": self.history})
        write_whole(folder / NAME, safetensors.numpy.save(arrays, {FORMAT: notes}))


def checkpoint_in(folder: Path, settings: dict[str, Any]) -> Checkpoint | None:
    """The folder's checkpoint, if any, which must have these settings. It makes the folder."""
    make_folder(folder)
    if not (folder / NAME).exists():
        return None
    found = _read(folder / NAME)
    for name, value in settings.items():
        if found.settings.get(name) != value:
            raise InputError(
                f"{folder} holds a run with another {name}. Give the same to go on with it, or "
                "another folder."
            )
    return found


def _read(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "np") as file:
            notes, names = json.loads(file.metadata()[FORMAT]), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        if notes["version"] != VERSION:
            raise ValueError("it needs a newer cocolab")
        memory = {n.removeprefix(_MEMORY): arrays.pop(n) for n in names if n.startswith(_MEMORY)}
        return Checkpoint(dict(notes["settings"]), list(notes["history"]), **arrays, memory=memory)
    except (KeyError, OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise FormatError(f"{path} cannot be read as a checkpoint: {error}") from error
