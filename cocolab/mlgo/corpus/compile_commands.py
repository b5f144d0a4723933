"""Units from a `compile_commands.json`. Its commands are read, and never run."""

import json
import os
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from cocolab.errors import FileError, FormatError, InputError
from cocolab.mlgo.corpus.clang import find_clang
from cocolab.mlgo.corpus.flags import for_language, front_end, split_words, with_absolute_paths
from cocolab.mlgo.corpus.parallel import CompileTask
from cocolab.mlgo.corpus.source_files import MOST_FILES, language_of
from cocolab.mlgo.corpus.unit import Unit

DATABASE = "compile_commands.json"


class Command(NamedTuple):
    folder: Path
    file: Path  # as the build names it: perhaps relative to the folder
    line: str | list[str]

    @property
    def source(self) -> Path:
        return (self.folder / self.file).resolve()


def tasks_of_database(path: Path, flags: Sequence[str]) -> list[CompileTask]:
    """A task for each C or C++ file. A file that is built twice is taken as it is built first."""
    commands: dict[Path, Command] = {}
    for number, entry in enumerate(_entries(path), 1):
        command = _command(entry, path, number)
        if language_of(command.file) in ("C", "C++"):
            commands.setdefault(command.source, command)
    if not commands:
        raise InputError(f"{path} lists no C or C++ file.")
    root = Path(os.path.commonpath([source.parent for source in commands]))
    project = (root.parent if root.name in ("src", "source", "lib") else root).name
    names = [source.relative_to(root).as_posix() for source in commands]
    flags = with_absolute_paths(flags)
    return [
        CompileTask(name, partial(_unit, command, project, name, flags))
        for name, command in zip(names, commands.values(), strict=True)
    ]


def _entries(path: Path) -> list[Any]:
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}. Have the build write it again.") from None
    if not isinstance(entries, list):
        raise FormatError(f"{path} should hold a list of commands, as a {DATABASE} does.")
    if len(entries) > MOST_FILES:
        raise InputError(f"{path} lists over {MOST_FILES:,} commands. Keep a part of them.")
    return entries


def _command(entry: Any, path: Path, number: int) -> Command:
    fields = entry if isinstance(entry, dict) else {}
    folder, file = fields.get("directory"), fields.get("file")
    line = fields.get("arguments") or fields.get("command") or None
    texts = [folder, file, *(line if isinstance(line, list) else [line])]
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise FormatError(
            f'Entry {number} of {path} needs a "directory", a "file", and either a "command" or '
            'a list of "arguments", all as text.'
        )
    return Command(path.parent / fields["directory"], Path(fields["file"]), line or [])


def _unit(command: Command, project: str, name: str, extra: Sequence[str]) -> Unit:
    if not command.folder.is_dir():
        raise FileError(
            f"{command.file} is built in {command.folder}, which is not there. "
            f"If the project has moved, have the build write {DATABASE} again."
        )
    words = split_words(command.line) if isinstance(command.line, str) else command.line
    flags, if_taken, forced = front_end(words, command.folder)
    language, clang = _language(words, command.file, forced), find_clang()
    target = next((flags[n + 1] for n, flag in enumerate(flags) if flag == "-target"), "")
    flags += [flag for flag in if_taken if clang.takes(flag, language, target)]
    flags = for_language([*flags, *extra], language)
    code = clang.bitcode(command.file, language, flags=flags, folder=command.folder)
    return Unit(project, name, language, code)


def _language(words: Sequence[str], file: Path, forced: str) -> str:
    if forced in ("c", "c++"):
        return forced.upper()
    # The compiler may follow launchers, as in `env CCACHE_DIR=cache ccache g++ -c a.c`.
    programs = takewhile(lambda word: not word.startswith(("-", "@")), words)
    names = (Path(word).name for word in programs if "=" not in word)
    is_cpp = any("++" in name for name in names if name != file.name)
    return "C++" if is_cpp or language_of(file) == "C++" else "C"
