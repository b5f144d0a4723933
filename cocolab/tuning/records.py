"""What tuning has found, kept on disk: a small JSON file for each layer and each network.

A file is written whole and then renamed, so of two processes that write at once, one wins.
"""

import dataclasses
import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cocolab.errors import CocolabWarning
from cocolab.kernels.convolution.layer import Schedule
from cocolab.kernels.layout import Grid
from cocolab.support.files import cache_folder, write_whole
from cocolab.tuning.space import Space
from cocolab.tuning.task import NetworkTask, Task

VERSION = 1
DAMAGE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)

Found = TypeVar("Found")

_ignored: ContextVar[bool] = ContextVar("ignored", default=False)


class Record(NamedTuple):
    schedule: Schedule
    budget: float  # the `tune=` that found it; only a larger one searches again


class GridRecord(NamedTuple):
    grid: Grid | None  # None leaves each layer's to the compiler
    budget: float


@contextmanager
def without_records() -> Iterator[None]:
    """What this thread compiles meanwhile ignores what is on record, and may be tuned anew."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)


def stored_schedule(task: Task) -> Schedule:
    record = look_up(task)
    return record.schedule if record else task.default


def stored_grid(task: NetworkTask) -> Grid | None:
    record = look_up_grid(task) if len(task.grids) > 1 else None
    return record.grid if record else None


def look_up(task: Task) -> Record | None:
    return parsed(task, lambda contents, budget: _record_in(contents, budget, task))


def look_up_grid(task: NetworkTask) -> GridRecord | None:
    return parsed(task, lambda contents, budget: GridRecord(_grid_in(contents, task), budget))


def store(task: Task, record: Record) -> None:
    """The default is stored as null: layers that share a key may have slightly different ones."""
    schedule = None if record.schedule == task.default else dataclasses.asdict(record.schedule)
    contents = {"key": json.loads(task.key), "schedule": schedule, "budget": record.budget}
    write_file(path_of(task), contents)


def store_grid(task: NetworkTask, record: GridRecord) -> None:
    write_file(path_of(task), {"key": json.loads(task.key), **record._asdict()})


def path_of(task: Task | NetworkTask) -> Path:
    return cache_folder("tuning") / f"{hashlib.sha256(task.key.encode()).hexdigest()[:32]}.json"


def parsed(
    task: Task | NetworkTask, parse: Callable[[dict[str, Any], float], Found]
) -> Found | None:
    if _ignored.get():
        return None
    path = path_of(task)
    try:
        contents = read_file(path)
        if contents["key"] != json.loads(task.key):
            raise ValueError("it is for another layer or machine")
        if not 0 <= (budget := float(contents["budget"])) < math.inf:
            raise ValueError("its budget is not a number of seconds")
        return parse(contents, budget)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DAMAGE as error:
        warn_of_damage(path, error)
        return None


def _grid_in(contents: dict[str, Any], task: NetworkTask) -> Grid | None:
    for grid in task.grids:
        if list(grid) == contents["grid"]:
            return grid
    if contents["grid"] is not None:
        raise ValueError("its grid is not one of the network's")
    return None


def _record_in(contents: dict[str, Any], budget: float, task: Task) -> Record:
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
