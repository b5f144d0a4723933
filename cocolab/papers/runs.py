"""One run of one result: its scale, where it ran, and the steps that it has finished."""

import contextlib
import json
import os
import platform
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from cocolab.errors import FileError
from cocolab.explore.study.fingerprint import hardware
from cocolab.explore.study.history import results_folder
from cocolab.support.cores import usable_cores
from cocolab.support.digests import digest_of, package_digest
from cocolab.support.files import write_whole

SCALES = ("smoke", "quick", "full")
STEP_FORMAT = 1
Value = TypeVar("Value")


class Run:
    """Steps are kept only until their run is whole, so a finished result is never reused."""

    def __init__(self, name: str, scale: str, seed: int, options: dict[str, Any]) -> None:
        self.scale, self.seed = scale, seed
        self.resumed: list[str] = []  # when each step that was not done now was done
        given = {option: _identity(value) for option, value in options.items()}
        data = os.environ.get("COCOLAB_DATA")
        key = digest_of([scale, seed, given, data, machine(), versions(), package_digest()])
        self.folder = results_folder() / "papers" / "unfinished" / f"{name}-{key}"

    def pick(self, *, smoke: Value, quick: Value, full: Value) -> Value:
        return {"smoke": smoke, "quick": quick, "full": full}[self.scale]

    def step(self, label: str, work: Callable[[], Any]) -> Any:
        """What `work` gives, as JSON would hand it back. Labels differ within a run."""
        path = self.file(label, ".json")
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # so do it again
            saved = json.loads(path.read_bytes())
            if saved["version"] == STEP_FORMAT:
                value, when = saved["value"], saved["when"]
                self.resumed.append(when)
                return value
        text = json.dumps({"value": work(), "version": STEP_FORMAT, "when": now()})
        with contextlib.suppress(FileError):  # a full disk costs only the chance to resume
            write_whole(path, text.encode())
        return json.loads(text)["value"]

    def file(self, label: str, suffix: str) -> Path:
        """A place for a step's own checkpoint, which goes when the run is whole."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{digest_of([label])}{suffix}"


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")


def machine() -> str:
    return f"{', '.join(hardware())}, {usable_cores()} core(s), {platform.system()}"


def versions() -> dict[str, str]:
    libraries = ("cocolab", "torch", "numpy", "numba", "llvmlite")
    return {name: version(name) for name in libraries} | {"python": platform.python_version()}


def _identity(value: Any) -> Any:
    """A file that was written again is another file."""
    if isinstance(value, Path) and value.exists():
        return str(value.resolve()), value.stat().st_mtime_ns
    return value
