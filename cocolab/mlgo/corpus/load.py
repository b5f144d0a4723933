"""Turn whatever the user has into units."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cocolab.errors import FileError, InputError
from cocolab.mlgo.corpus.compile_commands import DATABASE, tasks_of_database
from cocolab.mlgo.corpus.index import INDEX, read_units
from cocolab.mlgo.corpus.numba_functions import (
    Specialisation,
    is_numba_function,
    numba_units,
    specialisations_of,
)
from cocolab.mlgo.corpus.parallel import CompileTask, compile_all
from cocolab.mlgo.corpus.source_files import checked_flags, tasks_of_folder, unit_from_file
from cocolab.mlgo.corpus.unit import SPLITS, Unit
from cocolab.support.options import refuse_unknown


def load_corpus(
    source: Any = None, *, split: str | None = None, flags: Sequence[str] = ()
) -> list[Unit]:
    """The units of a corpus. Files that do not compile are left out, with one warning.

    Args:
        source: One of these, or a list of them:
            None, for cocolab's own kernels and some Numba code;
            a `compile_commands.json`, or a folder that has one;
            a C, C++, `.ll` or `.bc` file, or a folder of them;
            a folder that `build_corpus` made;
            a function made by Numba's `njit` or `cfunc`, or a `Unit`.
        split: Keep only this one. Everything but a built corpus is all "train".
        flags: More flags for clang, such as `-I`, `-D` and `-std`.
    """
    if split is not None:
        refuse_unknown([split], SPLITS, "split")
    parts = list(_parts(source, checked_flags(flags)))
    if not parts:
        raise InputError("The corpus is empty. Give a source, or None for the embedded one.")
    # Each kind is compiled together, and then the order of the sources is restored.
    from_files = iter(compile_all([part for part in parts if isinstance(part, CompileTask)]))
    from_numba = iter(numba_units([part for part in parts if isinstance(part, Specialisation)]))
    units = (
        part
        if isinstance(part, Unit)
        else next(from_files if isinstance(part, CompileTask) else from_numba)
        for part in parts
    )
    return list(dict.fromkeys(unit for unit in units if unit and split in (None, unit.split)))


def _parts(source: Any, flags: list[str]) -> Iterator[Unit | CompileTask | Specialisation]:
    if source is None:
        from cocolab.mlgo.corpus.embedded import embedded_corpus  # It imports Numba.

        yield from embedded_corpus()
    elif isinstance(source, Unit):
        yield source
    elif isinstance(source, str | os.PathLike):
        yield from _parts_at(Path(source).expanduser(), flags)
    elif isinstance(source, list | tuple):
        for each in source:
            yield from _parts(each, flags)
    elif is_numba_function(source):
        yield from specialisations_of(source)
    else:
        raise InputError(
            f"A corpus cannot be made from a {type(source).__name__}. Give a path, a function made "
            "by numba.njit or numba.cfunc, or a list of them."
        )


def _parts_at(path: Path, flags: list[str]) -> Sequence[Unit | CompileTask]:
    if not path.exists():
        raise FileError(f"There is no file or folder {path}.")
    if path.is_dir():
        listing = next(filter(Path.is_file, (path / INDEX, path / DATABASE)), None)
        return _parts_at(listing, flags) if listing else tasks_of_folder(path, flags)
    if path.name == INDEX:
        return read_units(path.parent)
    if path.suffix.lower() == ".json":
        return tasks_of_database(path, flags)
    return [CompileTask(path.name, partial(unit_from_file, path, flags=flags))]
