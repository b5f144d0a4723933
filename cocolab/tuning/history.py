"""The trials of earlier searches, on any layer and machine, for the estimator to learn from."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cocolab.support.files import cache_folder
from cocolab.tuning.estimator import FEATURES, Observation
from cocolab.tuning.records import DAMAGE, read_file, warn_of_damage, write_file

MOST_LESSONS, MOST_FILES = 3000, 64


def read_history() -> list[Observation]:
    """The newest first."""
    lessons: list[Observation] = []
    for path in _files():
        try:
            lessons += _lessons_in(path)
        except FileNotFoundError:  # another process has just cleared it away
            continue
        except DAMAGE as error:
            warn_of_damage(path, error)
        if len(lessons) >= MOST_LESSONS:
            break
    return lessons


def add_to_history(lessons: Sequence[Observation]) -> None:
    """Each search writes a file of its own, so none can spoil another's."""
    if lessons:
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        write_file(_folder() / name, {"features": FEATURES, "lessons": lessons})
    for old in _files()[MOST_FILES:]:
        with contextlib.suppress(OSError):
            old.unlink()


def _lessons_in(path: Path) -> list[Observation]:
    contents = read_file(path)
    if tuple(contents["features"]) != FEATURES:
        return []
    lessons = []
    for kind, features, log_ratio in contents["lessons"]:
        numbers = np.array([*features, log_ratio], float)
        if numbers.shape != (len(FEATURES) + 1,) or not (np.abs(numbers) < 1e3).all():
            raise ValueError("a trial has the wrong numbers")
        lessons.append(Observation(kind, numbers[:-1].tolist(), numbers[-1]))
    return lessons


def _folder() -> Path:
    return cache_folder("tuning") / "history"


def _files() -> list[Path]:
    return sorted(_folder().glob("*.json"), reverse=True)
