"""Where cocolab keeps its caches, and how it reads and writes a file."""

import os
import uuid
from pathlib import Path

import platformdirs

from cocolab.errors import FileError


def cache_folder(topic: str) -> Path:
    """`$COCOLAB_CACHE/topic`, or the same under the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("COCOLAB_CACHE") or platformdirs.user_cache_dir("cocolab")) / topic


def read_start(path: Path, count: int, kind: str) -> bytes:
    """At most `count` bytes, so that a huge file costs nothing to refuse."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise FileError(f"Cannot read the {kind} {path}: {error.strerror}.") from error


def write_whole(path: Path, *parts: bytes) -> None:
    """Write under a temporary name and rename, so that no reader sees half a file."""
    temporary = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        if path.exists() and not path.is_file() and not path.is_dir():  # renaming would destroy it
            raise OSError(0, "it is not a plain file")
        with temporary.open("xb") as file:
            file.writelines(parts)
        temporary.replace(path)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if temporary.exists():
            temporary.unlink()
