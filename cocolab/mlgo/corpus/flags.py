"""Of a build's command line, the flags that say what the source means.

Only what is listed here is kept, so no build can make clang write a file or load a plugin.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cocolab.errors import FileError, FormatError, InputError
from cocolab.support.files import decoded

MOST_RESPONSE_FILES = 100  # for one command

_WITH_A_FOLDER = ("-I", "-F", "-iquote", "-isystem", "-idirafter", "-isysroot", "--sysroot")
_WITH_A_HEADER = ("-include", "-imacros")
_KEPT_WITH_A_VALUE = (*_WITH_A_FOLDER, *_WITH_A_HEADER, "-D", "-U", "-target")
_DROPPED_WITH_A_VALUE = re.compile(
    r"-(o|M[FTQJ]|X[\w-]+|mllvm|mmlir|include-pch|isystem-after|arch|L|l|B|z|-param|-config)"
)
_LONG_NAMES = {"--target": "-target", "--include": "-include", "--language": "-x", "--std": "-std"}
_ALWAYS_KEPT = re.compile(r"-(stdlib=.+|ansi|pthread|trigraphs|undef|nostdinc(\+\+)?|nostdlibinc)")
# GCC knows more of these than clang does.
_KEPT_IF_TAKEN = re.compile(
    r"""-m(?!llvm|mlir|odule|igrate)[\w.,=+-]+
    | -f(no-)?(
        (cxx-)?exceptions | rtti | threadsafe-statics | operator-names | access-control
        | sized-deallocation | aligned-(new|allocation) | char8_t | coroutines | blocks | asm
        | (template|constexpr|bracket)-(depth|steps) | delayed-template-parsing | declspec
        | ms-(extensions|compatibility) | gnu-keywords | gnu89-inline | dollars-in-identifiers
        | builtin(-\w+)? | freestanding | common | openmp(-simd)? | (un)?signed-char | pack-struct
        | short-(enums|wchar) | wrapv | trapv | strict-(aliasing|overflow|enums|flex-arrays)
        | delete-null-pointer-checks | visibility(-inlines-hidden)? | semantic-interposition
        | fast-math | math-errno | finite-math-only | (trapping|rounding|associative)-math
        | signed-zeros | fp-contract | stack-protector(-\w+)? | omit-frame-pointer
        | (asynchronous-)?unwind-tables | jump-tables | plt
    )(=[\w.-]+)?""",
    re.VERBOSE,
)
# What these ask for is done after the front end, by parts of clang that llvmlite does not offer.
_UNFULFILLED = re.compile(
    r"""-fsanitize=(.*,)?(
        [\w-]*address | [\w-]*memory | thread | dataflow | fuzzer.* | (local-)?bounds | k?cfi.*
        | memtag.* | numerical | type | realtime | alloc-token
    )(,.*)?
    | --?coverage | -mllvm(=.*)? | -mcmodel=(?!(small|medlow|medany)$).*
    | -f(
        sanitize-coverage | (cs-)?profile-(arcs|generate|instr-generate) | test-coverage
        | memory-profile | pass-plugin | emulated-tls | (sjlj|wasm)-exceptions
    )(=.*)?""",
    re.VERBOSE,
)


class FrontEnd(NamedTuple):
    flags: list[str]
    if_taken: list[str]  # flags to pass only to a clang that knows them
    language: str  # as `-x` gives it, or empty


def front_end(arguments: Sequence[str], folder: Path) -> FrontEnd:
    """What matters among a compiler's arguments. Response files are read from `folder`."""
    flags: list[str] = []
    if_taken, language = [], ""
    for option, value in _options(_unwrapped(arguments, folder)):
        if value is None:
            if _ALWAYS_KEPT.fullmatch(option):
                flags.append(option)
            elif _KEPT_IF_TAKEN.fullmatch(option):
                if_taken.append(option)
        elif option == "-x":
            language = "" if value == "none" else value
        elif option == "-std":
            flags.append(f"-std={value}")
        elif option in _KEPT_WITH_A_VALUE and not value.startswith("@"):
            flags += [option, value]
    return FrontEnd(flags, if_taken, language)


def refuse_unfulfilled(flags: Sequence[str]) -> None:
    """Refuses a flag that needs clang's back end.

    Clang would take such a flag, and the object would silently lack what it asks for.
    """
    if flag := next(filter(_UNFULFILLED.fullmatch, _unwrapped(flags, Path())), None):
        raise InputError(
            f"{flag} needs clang's own back end, and only its front end runs here. "
            "Leave it out, or compile this build with clang itself."
        )


def with_absolute_paths(flags: Iterable[str]) -> list[str]:
    """The user's flags with absolute paths, so that they mean the same in a build's folder."""
    result = []
    for option, value in _options(flags):
        is_path = option in _WITH_A_FOLDER or option in _WITH_A_HEADER
        if value is None:
            result.append(option)
        elif is_path and Path(value).exists():
            result += [option, str(Path(value).absolute())]
        else:
            result += [f"-std={value}"] if option == "-std" else [option, value]
    return result


def for_language(flags: Iterable[str], language: str) -> list[str]:
    """The flags but the other language's `-std`, which clang refuses in a mixed folder."""
    return [f for f in flags if not f.startswith("-std=") or ("++" in f) == (language == "C++")]


def split_words(text: str) -> list[str]:
    """The words of a command, as a shell would split it but with nothing expanded."""
    try:
        return shlex.split(text.replace("\r\n", "\n").replace("\\\n", ""))
    except ValueError as error:
        raise FormatError(f"Cannot split {text[:200]!r} into words: {error}.") from None


def expanded(arguments: Sequence[str], folder: Path) -> tuple[list[str], list[Path]]:
    """The arguments with each response file's words in its place, and those files."""
    waiting, words, files = list(reversed(arguments)), [], list[Path]()
    while waiting:
        word = waiting.pop()
        if word.startswith("@") and not word.startswith(("@rpath", "@loader_", "@executable_")):
            if len(files) == MOST_RESPONSE_FILES:
                raise FormatError(f"{word} leads to over {MOST_RESPONSE_FILES} response files.")
            files.append(folder / word[1:])
            waiting += reversed(_response_file(files[-1]))
        else:
            words.append(word)
    return words, files


def _unwrapped(arguments: Sequence[str], folder: Path) -> Iterator[str]:
    """The arguments, with response files read and the preprocessor's flags brought out."""
    waiting = expanded(arguments, folder)[0][::-1]
    while waiting:
        word = waiting.pop()
        if word.startswith("-Wp,"):
            waiting += reversed(word.split(",")[1:])
        elif word == "-Xclang" and waiting[-2:] == ["-Xclang", "-include"]:
            del waiting[-2]  # How CMake names the header that it precompiles.
        else:
            yield word


def _response_file(path: Path) -> list[str]:
    try:
        return split_words(decoded(path.read_bytes(), path))
    except OSError as error:
        raise FileError(f"Cannot read the response file {path}: {error.strerror}.") from error


def _options(arguments: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each option with its value, whether that is joined to it or follows it."""
    words, valued = iter(arguments), (*_KEPT_WITH_A_VALUE, "-x")
    for word in words:
        name, equals, value = word.partition("=")
        name = _LONG_NAMES.get(name, name)
        if equals and name in ("-std", "-x", "-target", "-include", "--sysroot"):
            yield name, value
        elif not equals and (name in (*valued, "-std") or _DROPPED_WITH_A_VALUE.fullmatch(name)):
            yield name, next(words, "")
        elif joined := next(filter(word.startswith, valued), None):
            yield joined, word.removeprefix(joined)
        else:
            yield word, None
