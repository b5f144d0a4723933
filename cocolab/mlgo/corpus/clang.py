"""Find clang, and run its front end alone."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cocolab.errors import FileError, InputError

OLDEST = 15  # The first whose pointers are opaque, as llvmlite's are.
TIMEOUT_SECONDS = 300
MESSAGE_LINES = 12
BITCODE_STARTS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")  # bare, and in Apple's wrapper

# -Oz marks functions `minsize optsize`; no pass runs, so every inlining decision is still open.
BEFORE_OPTIMISATION = ("-Oz", "-fPIC", "-g0", "-Xclang", "-disable-llvm-passes", "-emit-llvm", "-c")


@dataclass(frozen=True)
class Clang:
    program: str
    version: str

    def bitcode(
        self, source: Path, language: str, *, flags: Sequence[str] = (), folder: Path | None = None
    ) -> bytes:
        """Compile `source` as "C" or "C++". Relative paths start from `folder`."""
        # Clang would take such a name for an option, or for a file of options.
        name = f".{os.sep}{source}" if str(source).startswith(("-", "@")) else str(source)
        command = [self.program, *flags, *BEFORE_OPTIMISATION, "-w", "-x", language.lower(), name]
        try:
            done = subprocess.run(
                [*command, "-o", "-"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"clang took over {TIMEOUT_SECONDS} s on {source}.") from None
        except (OSError, ValueError) as error:
            raise FileError(f"Cannot compile {source}: {error}.") from error
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            lines = [line for line in lines if not line.startswith("In file included from")]
            raise InputError("\n".join([f"clang cannot compile {source}:", *lines[:MESSAGE_LINES]]))
        if not done.stdout.startswith(BITCODE_STARTS):
            raise InputError(
                f"clang made no bitcode of {source}. Leave out flags that ask for something else, "
                "such as -E, -fsyntax-only and --version."
            )
        return done.stdout

    def takes(self, flag: str, language: str, target: str = "") -> bool:
        return _takes(self.program, flag, language, target)


@functools.cache
def _takes(program: str, flag: str, language: str, target: str) -> bool:
    machine = ["-target", target] if target else []
    command = [program, *machine, "-fsyntax-only", "-x", language.lower(), "-", flag]
    return subprocess.run(command, input=b"", capture_output=True).returncode == 0


def find_clang() -> Clang:
    """`$COCOLAB_CLANG`, or else the newest clang on the PATH whose bitcode llvmlite can read."""
    return _find(os.environ.get("COCOLAB_CLANG", ""), os.environ.get("PATH", os.defpath))


@functools.cache
def _find(chosen: str, path: str) -> Clang:
    from llvmlite.binding import llvm_version_info

    readable = range(OLDEST, llvm_version_info[0] + 1)
    names = [chosen] if chosen else ["clang", *(f"clang-{major}" for major in readable)]
    programs = filter(None, (shutil.which(name, path=path) for name in names))
    found = list(filter(None, map(_identify, programs)))
    if usable := [clang for clang in found if _major(clang) in readable]:
        return max(usable, key=_major)
    seen = ", ".join(f"{clang.program} is {clang.version}" for clang in found)
    absent = f"COCOLAB_CLANG is {chosen!r}, which is no clang" if chosen else "none is on the PATH"
    raise FileError(
        f"C and C++ need clang {readable[0]} to {readable[-1]}, and {seen or absent}. "
        "Install one (on Debian: apt install clang-19), or set COCOLAB_CLANG to its path."
    )


def _identify(program: str) -> Clang | None:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = re.search(rb"clang version (\d+[\d.]*)", said)
    # Absolute, since it is run in the folders of the sources.
    return Clang(str(Path(program).absolute()), version[1].decode()) if version else None


def _major(clang: Clang) -> int:
    return int(clang.version.partition(".")[0])
