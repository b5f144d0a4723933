"""The index of a built corpus: which projects are in the folder, and what each was made from."""

import json
from pathlib import Path
from typing import Any

from cocolab.errors import FormatError
from cocolab.mlgo.corpus.unit import Unit
from cocolab.support.files import write_whole

INDEX = "corpus.json"
FORMAT, VERSION = "cocolab corpus", 1


def read_index(folder: Path) -> dict[str, Any]:
    """The entry of each finished project, by name."""
    path = folder / INDEX
    try:
        index = json.loads(path.read_bytes())
        kind, version, projects = index["format"], index["version"], dict(index["projects"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(folder, error) from error
    if (kind, version) != (FORMAT, VERSION):
        raise FormatError(
            f"{path} is {kind!r} version {version}, and this cocolab reads {FORMAT!r} version "
            f"{VERSION}. Build the corpus again in another folder."
        )
    return projects


def write_index(folder: Path, projects: dict[str, Any]) -> None:
    index = {"format": FORMAT, "version": VERSION, "projects": projects}
    write_whole(folder / INDEX, json.dumps(index, indent=1).encode())


def read_units(folder: Path) -> list[Unit]:
    projects = read_index(folder)
    try:
        return [
            Unit(project, name, entry["language"], (folder / file).read_bytes(), entry["split"])
            for project, entry in projects.items()
            for name, file in entry["units"].items()
        ]
    except (OSError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(folder, error) from error


def _damaged(folder: Path, error: Exception) -> FormatError:
    return FormatError(
        f"The corpus in {folder} is damaged ({type(error).__name__}: {error}). "
        f"Delete its {INDEX} and build it again."
    )
