"""Compile many files at once, and go on past those that fail."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from cocolab.errors import CocolabWarning, Error, InputError
from cocolab.support.cores import usable_cores
from cocolab.support.progress import track

NAMES_SHOWN = 5


class CompileTask(NamedTuple):
    name: str
    run: Callable[[], Any]


def compile_all(tasks: Sequence[CompileTask], *, jobs: int | None = None) -> list[Any]:
    """Each task's result, or None. Failures give one warning, or an error if nothing is left."""
    pool = ThreadPoolExecutor(jobs or usable_cores())  # Threads will do: each waits for a process.
    try:
        outcomes = list(track(pool.map(_attempt, tasks), "Compiling", total=len(tasks)))
    finally:
        pool.shutdown(cancel_futures=True)
    failures = [(t.name, o) for t, o in zip(tasks, outcomes, strict=True) if isinstance(o, Error)]
    if failures:
        _report(failures, len(tasks))
    return [None if isinstance(outcome, Error) else outcome for outcome in outcomes]


def _attempt(task: CompileTask) -> Any:
    try:
        return task.run()
    except Error as error:
        return error


def _report(failures: list[tuple[str, Error]], total: int) -> None:
    first = failures[0][1]
    if len(failures) == total:
        raise first if total == 1 else InputError(f"None of the {total} files compiles. {first}")
    names = ", ".join(name for name, _ in failures[:NAMES_SHOWN])
    more = ", ..." if len(failures) > NAMES_SHOWN else ""
    message = f"Left out {len(failures)} of {total} files ({names}{more}). {first}"
    warnings.warn(message, CocolabWarning, stacklevel=4)
