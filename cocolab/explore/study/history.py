"""Rows of results on disk, saved as they come: one small JSON file for each.

So a kill loses no finished row, and two notebooks can add to one journal at the same time.
"""

import contextlib
import json
import os
import time
import uuid
import warnings
from pathlib import Path

import platformdirs

from cocolab.errors import CocolabWarning, Error, FileError
from cocolab.explore.study.provenance import UNKNOWN_SOFTWARE
from cocolab.explore.study.settings import Settings
from cocolab.explore.study.study import Row
from cocolab.support.files import write_whole

FORMAT_VERSION = 1
_NUMBERS = (
    *("accuracy", "accuracy_low", "accuracy_high", "samples", "distance"),
    *("flops", "bytes", "latency_ms", "latency_spread_ms"),
)
_NEEDED = {*_NUMBERS, "network", "measure"}


def results_folder() -> Path:
    """Not the cache, which users may delete at any time."""
    chosen = os.environ.get("COCOLAB_RESULTS")
    return Path(chosen) if chosen else platformdirs.user_data_path("cocolab") / "results"


class History:
    """It writes to `folder`. The `earlier` folders' rows come first, as other software's."""

    def __init__(self, folder: Path, *earlier: Path) -> None:
        self.folder = folder
        self._files = _files_in(folder)
        shown = [path for each in earlier if each != folder for path in _files_in(each)]
        self.rows: list[Row] = list(filter(None, map(_read, shown)))
        for row in self.rows:
            if row["software"] != UNKNOWN_SOFTWARE:
                row["software"] = f"{row['software']}, other libraries"
        self.rows += filter(None, map(_read, self._files))

    def add(self, row: Row) -> None:
        """The row is kept in memory even if it cannot be saved."""
        self.rows = [*self.rows, row]
        path = self.folder / f"row-{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        try:
            write_whole(path, json.dumps({"version": FORMAT_VERSION, "row": row}).encode())
            self._files.append(path)
        except FileError as error:
            warnings.warn(f"A result was not saved. {error}", CocolabWarning, stacklevel=2)

    def erase(self) -> None:
        for path in self._files:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("row-*.json"))


def _read(path: Path) -> Row | None:
    """With the defaults of the settings that are newer than the row."""
    try:
        saved = json.loads(path.read_bytes())
        row = saved["row"]
        if saved["version"] == FORMAT_VERSION and row.keys() >= _NEEDED:
            settings = Settings.of_row(row)  # a newer cocolab may know values that this does not
            if all(isinstance(row[name], int | float) for name in _NUMBERS):
                whole = {"network": row["network"], **settings.values(), **row}
                return whole | {"software": row.get("software", UNKNOWN_SOFTWARE)}
    except (Error, OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    message = f"{path} is damaged, or from a newer cocolab. It is left as it is, and not shown."
    warnings.warn(message, CocolabWarning, stacklevel=2)
    return None
