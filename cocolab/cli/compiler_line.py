"""A C compiler's command line, as a Makefile writes it.

Typer cannot read one: if it knew `-o` and `-c`, it would find both of them in `-fcommon`.
"""

import difflib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from cocolab.errors import InputError
from cocolab.mlgo.corpus.source_files import language_of

# What follows one of these is not the source, whatever it ends in.
_WITH_A_VALUE = ("-I", "-D", "-U", "-include", "-imacros", "-MF", "-MT", "-MQ", "-Xclang")
_FOR_OTHER_OUTPUT = ("-E", "-S", "-M", "-MM", "-emit-llvm", "-fsyntax-only")


class CompilerLine(NamedTuple):
    source: Path
    output: Path
    flags: list[str]  # for clang


def read_line(words: Sequence[str], own_options: Collection[str]) -> CompilerLine:
    """`own_options` are gone from the words, and are given only to catch a misspelt one."""
    sources, flags, output = [], [], None
    for word in (rest := iter(words)):
        _refuse_unsuitable(word, own_options)
        if word.startswith("-o"):
            output = word.removeprefix("-o") or next(rest, "")
        elif word in _WITH_A_VALUE:
            flags += [word, _value_of(word, next(rest, None))]
        elif not word.startswith("-") and language_of(Path(word)):
            sources.append(Path(word).expanduser())
        elif word != "-c":
            flags.append(word)
    if len(sources) != 1:
        found = ", ".join(map(str, sources)) or "none"
        raise InputError(f"Give one C, C++, .ll or .bc file to compile. Found: {found}.")
    if output in ("", "-"):
        raise InputError("-o takes the name of a file, as in -o main.o.")
    target = Path(output).expanduser() if output else Path(f"{sources[0].stem}.o")
    return CompilerLine(sources[0], target, flags + _dependency_flags(flags, target))


def _value_of(flag: str, value: str | None) -> str:
    if value is None:
        raise InputError(f"{flag} needs a value after it.")
    return value


def _refuse_unsuitable(word: str, own_options: Collection[str]) -> None:
    if word in _FOR_OTHER_OUTPUT:
        raise InputError(f"This command makes only object code. For {word}, run clang itself.")
    if word.startswith("-x"):
        raise InputError("The file's suffix decides its language. Leave out -x.")
    name = word.partition("=")[0]
    if name.startswith("--") and (close := difflib.get_close_matches(name, own_options, 1, 0.8)):
        raise InputError(f"clang has no option {name}. Did you mean {close[0]}, before any --?")


def _dependency_flags(flags: list[str], output: Path) -> list[str]:
    """Clang names both the file and its rule after the output, and here it writes to a pipe."""

    def has(*starts: str) -> bool:
        return any(flag.startswith(starts) for flag in flags)

    if not has("-MD", "-MMD"):
        return []
    file = [] if has("-MF") else ["-MF", str(output.parent / f"{output.stem}.d")]
    return file + ([] if has("-MT", "-MQ") else ["-MQ", str(output)])
