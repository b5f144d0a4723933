"""A C compiler's command line, as a Makefile writes it.

Typer cannot read one: if it knew `-o` and `-c`, it would find both of them in `-fcommon`.
"""

import difflib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from cocolab.errors import InputError
from cocolab.mlgo.corpus.flags import expanded
from cocolab.mlgo.corpus.source_files import language_of

# What follows one of these is not the source, whatever it ends in.
_WITH_A_VALUE = ("-I", "-D", "-U", "-include", "-imacros", "-MT", "-MQ", "-Xclang")
_FOR_OTHER_OUTPUT = ("-E", "-S", "-M", "-MM", "-emit-llvm", "-fsyntax-only")
_RULE_FOR_THE_PREPROCESSOR = re.compile(r"-Wp,(-MM?D),([^,]+)")


class CompilerLine(NamedTuple):
    source: Path
    output: Path
    flags: list[str]  # for clang
    rule_file: Path | None  # where -MD or -MMD wants the rule that names the headers
    response_files: list[Path]

    def flags_with_rule_in(self, file: Path) -> list[str]:
        """Flags that make clang write the rule to `file`, whether or not the line asks for one."""
        kind = [] if self.rule_file else ["-MD"]
        is_named = any(flag.startswith(("-MT", "-MQ")) for flag in self.flags)
        target = [] if is_named else ["-MQ", str(self.output)]  # clang's own output is a pipe
        return [*self.flags, *kind, *target, "-MF", str(file)]


def read_line(words: Sequence[str], own_options: Collection[str]) -> CompilerLine:
    """`own_options` are gone from the words, and are given only to catch a misspelt one."""
    sources, flags, output, rule = [], [], None, ""
    words, response_files = expanded(words, Path())
    for word in (rest := iter(words)):
        _refuse_unsuitable(word, own_options)
        if word.startswith("-o"):
            output = word.removeprefix("-o") or next(rest, "")
        elif word.startswith("-MF"):
            rule = word.removeprefix("-MF") or _value_of(word, next(rest, None))
        elif wrapped := _RULE_FOR_THE_PREPROCESSOR.fullmatch(word):
            flags.append(wrapped[1])
            rule = wrapped[2]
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
    rule_file = None
    if {"-MD", "-MMD"} & set(flags):
        rule_file = Path(rule) if rule else target.parent / f"{target.stem}.d"
        if os.path.realpath(rule_file) == os.path.realpath(target):
            raise InputError(
                f"{target} cannot hold both the object and its rule. Give another -MF."
            )
    return CompilerLine(sources[0], target, flags, rule_file, response_files)


def prerequisites(rule: bytes) -> list[str]:
    """The files that a rule of clang's says were read."""
    names = re.findall(r"(?:\\ |\S)+", os.fsdecode(rule).partition(": ")[2])
    return [re.sub(r"\\(?=[ #])|\$(?=\$)", "", name) for name in names]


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
