"""The trials of earlier searches, on any layer and machine, for the estimator to learn from."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cocolab.support.files import cache_folder
from cocolab.tuning.estimator import FEATURES, Observation
from cocolab.tuning.records import STORE

MOST_OBSERVATIONS, MOST_FILES = 3000, 64


def read_history() -> list[Observation]:
    """The observations of earlier searches, the newest first."""
    observations: list[Observation] = []
    for path in _files():
        observations += STORE.read(path, _observations_in) or []
        if len(observations) >= MOST_OBSERVATIONS:
            break
    return observations


def add_to_history(observations: Sequence[Observation]) -> None:
    """Save a search's observations in a file of their own, so that none spoils another's."""
    if observations:
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        # "lessons" is what the file format calls observations.
        STORE.write(_folder() / name, {"features": FEATURES, "lessons": observations})
    for old in _files()[MOST_FILES:]:
        with contextlib.suppress(OSError):
            old.unlink()


def _observations_in(contents: dict[str, Any]) -> list[Observation]:
    """Features are known by name. One that a file lacks, as of a newer method, did not vary."""
    names, observations = list(contents["features"]), []
    for kind, features, log_ratio in contents["lessons"]:
        numbers = np.array([*features, log_ratio], float)
        if numbers.shape != (len(names) + 1,) or not (np.abs(numbers) < 1e3).all():
            raise ValueError("a trial has the wrong numbers")
        known = dict(zip(names, numbers.tolist(), strict=False))
        observations.append(Observation(kind, [known.get(n, 0.0) for n in FEATURES], numbers[-1]))
    return observations


def _folder() -> Path:
    return cache_folder("tuning") / "history"


def _files() -> list[Path]:
    return sorted(_folder().glob("*.json"), reverse=True)
