"""Records of finished work on disk, from which interrupted work resumes: one small file each.

A file is written whole and then renamed, so a kill loses no finished record, and of two processes
that write at once, one wins. A record that cannot be read or written never stops the work.
"""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from cocolab.errors import CocolabWarning, Error
from cocolab.support.files import write_whole

Parsed = TypeVar("Parsed")

_DAMAGE = (
    *(Error, OSError, ValueError, KeyError, TypeError),
    *(AttributeError, OverflowError, RecursionError),
)


@dataclass(frozen=True)
class RecordStore:
    """Reads and writes one kind of record, as JSON that states its format's version.

    `damaged` words the warning for a file that cannot be used, from its path and the reason, and
    `unsaved` that for one that cannot be written. None gives no warning.
    """

    version: int
    damaged: Callable[[Path, str], str] | None = None
    unsaved: Callable[[OSError], str] | None = "A result was not saved. {}".format
    ending: str = ""  # after the JSON

    def read(self, path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed | None:
        """What `parse` makes of a record, or None if it is missing, damaged or of another version.

        `parse` refuses a record by raising, as with a `ValueError` that gives the reason.
        """
        try:
            record = json.loads(path.read_bytes())
            if record["version"] != self.version:
                raise ValueError(f"its format is version {record['version']}, not {self.version}")
            return parse(record)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except _DAMAGE as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            _warn(self.damaged, path, reason)
            return None

    def write(self, path: Path, record: dict[str, Any]) -> bool:
        """Save a record, and say whether it was. The version comes first, unless it has a place."""
        stamped = record if "version" in record else {"version": self.version, **record}
        return self.write_bytes(path, (json.dumps(stamped) + self.ending).encode())

    def write_bytes(self, path: Path, contents: bytes) -> bool:
        """Save a file that is not JSON, such as a record's tensors."""
        with suppress(OSError):  # the writing then fails, and says why
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_whole(path, contents)
        except OSError as error:
            _warn(self.unsaved, error)
            return False
        return True


def _warn(message: Callable[..., str] | None, *details: object) -> None:
    if message is not None:
        warnings.warn(message(*details), CocolabWarning, stacklevel=3)
