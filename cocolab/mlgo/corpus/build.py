"""Build the larger corpus from the catalogue's source archives."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from cocolab.errors import FileError, FormatError, InputError
from cocolab.mlgo.corpus.archives import unpack
from cocolab.mlgo.corpus.catalogue import Project, read_catalogue
from cocolab.mlgo.corpus.clang import BEFORE_OPTIMISATION, Clang, find_clang
from cocolab.mlgo.corpus.index import INDEX, read_index, write_index
from cocolab.mlgo.corpus.parallel import CompileTask, compile_all
from cocolab.support.files import write_whole
from cocolab.support.options import refuse_unknown, whole_number
from cocolab.support.progress import track

RELEASE_BUILD = ("-DNDEBUG",)
MOST_JOBS = 1024


def build_corpus(
    folder: str | os.PathLike[str],
    *,
    projects: Iterable[str] | None = None,
    jobs: int | None = None,
) -> Path:
    """Download the public corpus and compile it to bitcode, in a folder that `load_corpus` reads.

    Called again, it compiles only what is missing. The folder can be read while it grows.

    Args:
        folder: Where to put it.
        projects: Names from the catalogue; all of them by default.
        jobs: How many files to compile at once; one for each core by default.
    """
    chosen = _choose(projects)
    jobs = None if jobs is None else whole_number("jobs", jobs, 1, MOST_JOBS)
    clang, corpus = find_clang(), Path(folder).expanduser()
    index = read_index(corpus) if (corpus / INDEX).exists() else {}
    for project in track(chosen, "Building the corpus"):
        if not _is_built(project, clang, corpus, index.get(project.name)):
            if index.pop(project.name, None):  # Its files are about to change.
                write_index(corpus, index)
            index[project.name] = _build(project, clang, corpus, jobs)
            write_index(corpus, index)
    return corpus


def _choose(names: Iterable[str] | None) -> list[Project]:
    catalogue = read_catalogue()
    names = list(catalogue if names is None else [names] if isinstance(names, str) else names)
    refuse_unknown(names, catalogue, "project")
    if not names:
        raise InputError(f"Name at least one project. Choose from: {', '.join(catalogue)}.")
    return [catalogue[name] for name in names]


def _is_built(project: Project, clang: Clang, corpus: Path, entry: dict[str, Any] | None) -> bool:
    return (
        entry is not None
        and entry.get("key") == _digest(project, _recipe(project, clang))
        and not entry["left_out"]
        and all((corpus / file).is_file() for file in entry["units"].values())
    )


def _build(project: Project, clang: Clang, corpus: Path, jobs: int | None) -> dict[str, Any]:
    """Compile one project, and return its entry for the index."""
    _prepare(corpus / project.name, _recipe(project, clang))

    def compile_one(root: Path, name: str) -> tuple[str, str]:
        file = f"{project.name}/{name.replace('/', '-')}.bc"
        if not (corpus / file).exists():
            # Relative paths keep the temporary folder's name out of the bitcode.
            flags = [*RELEASE_BUILD, *project.flags]
            code = clang.bitcode(Path(name), project.language, flags=flags, folder=root)
            write_whole(corpus / file, code)
        return name, file

    with tempfile.TemporaryDirectory() as scratch:
        root = unpack(project, Path(scratch))
        names = project.files(root)
        if not names:
            raise FormatError(f"{project.package} holds none of the sources of {project.name}.")
        tasks = [
            CompileTask(f"{project.name}/{name}", partial(compile_one, root, name))
            for name in names
        ]
        units = dict(filter(None, compile_all(tasks, jobs=jobs)))
    return {
        "language": project.language,
        "split": project.split,
        "licence": project.licence,
        "package": project.package,
        "clang": clang.version,
        "key": _digest(project, _recipe(project, clang)),
        "units": units,
        "left_out": [name for name in names if name not in units],
    }


def _prepare(folder: Path, recipe: str) -> None:
    """Make the project's folder. Bitcode that is there stays only if it was made the same way."""
    stamp = folder / ".recipe"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if stamp.exists() and stamp.read_bytes() == recipe.encode():
            return
        if not stamp.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds other files. Build the corpus in another folder.")
        for stale in folder.glob("*.bc"):
            stale.unlink()
    except OSError as error:
        raise FileError(f"Cannot build the corpus in {folder}: {error.strerror}.") from error
    write_whole(stamp, recipe.encode())


def _recipe(project: Project, clang: Clang) -> str:
    """A digest of all that the bitcode of any one file depends on."""
    deletions = project.deletions.items()
    sources = project.sha256, project.root, project.copies, project.language, *deletions
    return _digest(sources, clang.version, BEFORE_OPTIMISATION, RELEASE_BUILD, project.flags)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
