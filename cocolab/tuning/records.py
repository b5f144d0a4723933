"""What tuning has found, kept on disk: a small JSON file for each task.

A file is written whole and then renamed, so of two processes that write at once, one wins.
"""

import dataclasses
import hashlib
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from cocolab.errors import CocolabWarning
from cocolab.files import cache_folder, write_whole
from cocolab.kernels.layer import Schedule
from cocolab.tuning.space import Space
from cocolab.tuning.task import Task

VERSION = 1
DAMAGE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)

_ignored: ContextVar[bool] = ContextVar("ignored", default=False)


class Record(NamedTuple):
    schedule: Schedule
    budget: float  # the `tune=` that found it; only a larger one searches again


@contextmanager
def without_records() -> Iterator[None]:
    """What this thread compiles meanwhile gets the default schedules, or is tuned anew."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)


def stored_schedule(task: Task) -> Schedule:
    record = look_up(task)
    return record.schedule if record else task.default


def look_up(task: Task) -> Record | None:
    path = path_of(task)
    try:
        return None if _ignored.get() else _record_in(read_file(path), task)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DAMAGE as error:
        warn_of_damage(path, error)
        return None


def store(task: Task, record: Record) -> None:
    """The default is stored as null: layers that share a key may have slightly different ones."""
    schedule = None if record.schedule == task.default else dataclasses.asdict(record.schedule)
    contents = {"key": json.loads(task.key), "schedule": schedule, "budget": record.budget}
    write_file(path_of(task), contents)


def path_of(task: Task) -> Path:
    return cache_folder("tuning") / f"{hashlib.sha256(task.key.encode()).hexdigest()[:32]}.json"


def _record_in(contents: dict[str, Any], task: Task) -> Record:
    if contents["key"] != json.loads(task.key):
        raise ValueError("it is for another layer or machine")
    if not 0 <= (budget := float(contents["budget"])) < math.inf:
        raise ValueError("its budget is not a number of seconds")
    if contents["schedule"] is None:
        return Record(task.default, budget)
    schedule = Schedule(**contents["schedule"])
    typed = all(type(getattr(schedule, f.name)) is f.type for f in dataclasses.fields(Schedule))
    if not typed or schedule not in Space(task):
        raise ValueError("its schedule is not legal for the layer")
    return Record(schedule, budget)


def read_file(path: Path) -> dict[str, Any]:
    contents = json.loads(path.read_bytes())
    if contents["version"] != VERSION:
        raise ValueError(f"its format is version {contents['version']}, not {VERSION}")
    return contents


def write_file(path: Path, contents: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps({"version": VERSION, **contents}).encode(), b"\n")
    except OSError:
        warnings.warn(
            f"Cannot write in {cache_folder('tuning')}, so this tuning will be forgotten. Set "
            "COCOLAB_CACHE to a folder that can be written.",
            CocolabWarning,
            stacklevel=1,
        )


def warn_of_damage(path: Path, error: Exception) -> None:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    message = f"Ignoring the damaged tuning file {path} ({reason}). It is safe to delete."
    warnings.warn(message, CocolabWarning, stacklevel=1)
