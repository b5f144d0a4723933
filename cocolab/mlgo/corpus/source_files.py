"""Units from C, C++, `.ll` and `.bc` files: one of them, or a folder."""

import io
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cocolab.errors import FileError, FormatError, InputError
from cocolab.mlgo.corpus.clang import find_clang
from cocolab.mlgo.corpus.flags import for_language, split_words
from cocolab.mlgo.corpus.parallel import CompileTask
from cocolab.mlgo.corpus.unit import Unit
from cocolab.support.files import decoded

MOST_FILES = 100_000
LANGUAGES = {".c": "C", ".ll": "IR", ".bc": "IR"} | dict.fromkeys(
    (".cc", ".cp", ".cpp", ".cxx", ".c++"), "C++"
)
_KINDS = "C, C++, .ll or .bc"

# For a process of its own, since some broken modules abort LLVM.
_CHECK_MODULE = """
import sys, llvmlite.binding as llvm
code, is_bitcode = sys.stdin.buffer.read(), sys.argv[1] == ".bc"
try:
    (llvm.parse_bitcode(code) if is_bitcode else llvm.parse_assembly(code.decode())).verify()
except RuntimeError as error:
    sys.exit(str(error))
"""


def unit_from_file(path: str | os.PathLike[str], *, flags: Sequence[str] = ()) -> Unit:
    """One C, C++, `.ll` or `.bc` file. `flags` are for clang: `-I`, `-D`, `-std` and the like."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileError(f"There is no file {file}.")
    if language_of(file) is None:
        raise InputError(f"{file} is not a {_KINDS} file: it should end in {', '.join(LANGUAGES)}.")
    return _unit(file, file.absolute().parent.name, file.name, checked_flags(flags))


def tasks_of_folder(folder: Path, flags: Sequence[str]) -> list[CompileTask]:
    # Searched last, so that they hide no system header.
    flags = [*flags, f"-idirafter{folder}", f"-idirafter{folder / 'include'}"]
    names = [file.relative_to(folder).as_posix() for file in _sources_below(folder)]
    if not names:
        raise InputError(f"{folder} holds no {_KINDS} file, and no compile_commands.json.")
    project = folder.resolve().name
    return [
        CompileTask(name, partial(_unit, folder / name, project, name, flags)) for name in names
    ]


def language_of(path: Path) -> str | None:
    return "C++" if path.suffix == ".C" else LANGUAGES.get(path.suffix.lower())


def checked_flags(flags: Sequence[str]) -> list[str]:
    words = split_words(flags) if isinstance(flags, str) else flags
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise InputError(f"flags must be a list of strings, like ['-Iinclude'], not {flags!r}.")
    return list(words)


def _sources_below(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder):
        # CMake leaves its probes of the compiler in CMakeFiles.
        folders[:] = [name for name in folders if not name.startswith(".") and name != "CMakeFiles"]
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += [path for path in paths if language_of(path) and path.is_file()]
        if len(found) > MOST_FILES:
            raise InputError(f"{folder} holds over {MOST_FILES:,} source files. Name a part of it.")
    return sorted(found)


def _unit(file: Path, project: str, name: str, flags: Sequence[str]) -> Unit:
    language = language_of(file)
    assert language is not None
    if language == "IR":
        return Unit(project, name, language, _module_in(file))
    code = find_clang().bitcode(file, language, flags=for_language(flags, language))
    return Unit(project, name, language, code)


def _module_in(file: Path) -> bytes:
    kind = file.suffix.lower()
    try:
        code = file.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {file}: {error.strerror}.") from error
    if kind != ".bc":
        code = io.StringIO(decoded(code, file), newline=None).read().encode()
    command = [sys.executable, "-P", "-c", _CHECK_MODULE, kind]
    check = subprocess.run(command, input=code, capture_output=True)
    if check.returncode:
        said = check.stderr.decode(errors="replace").strip()[:1000]
        raise FormatError(f"LLVM cannot read {file}: {said}")
    return code
