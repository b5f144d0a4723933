"""The two FIFOs over which one of LLVM's advisors asks, and is answered.

LLVM writes a line of JSON that lists the features. Then, for each question, it writes a line,
the features' raw bytes and a newline, and waits for one int64.
"""

import contextlib
import json
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cocolab.errors import FileError

_TYPES = {"int64_t": np.int64, "float": np.float32}
_CHUNK = 1 << 16


class Question(NamedTuple):
    raw: bytes
    layout: np.dtype[Any]
    function: str  # that LLVM is working on, if that is known

    @property
    def features(self) -> Any:
        """The features' values, by name."""
        return np.frombuffer(self.raw, self.layout)[0]

    @property
    def legal(self) -> list[int]:
        if "mask" not in (self.layout.names or ()):
            return [0, 1]
        return np.flatnonzero(self.features["mask"]).tolist()


def require_fifos() -> None:
    if not hasattr(os, "mkfifo"):
        raise FileError(
            "LLVM asks for advice over FIFOs (named pipes), and this system has none. Use Linux, "
            "macOS or WSL for cocolab.mlgo. The rest of cocolab works here."
        )


class Channel:
    def __init__(self, base: Path) -> None:
        require_fifos()
        paths = [f"{base}.in", f"{base}.out"]
        try:
            for path in paths:
                os.mkfifo(path, 0o600)
        except OSError as error:
            raise FileError(
                f"Cannot make a FIFO in {base.parent}: {error.strerror}. LLVM asks for advice over "
                "FIFOs, so set TMPDIR to a folder that can hold them."
            ) from error
        # Held open both ways, they never block an open, and last from one module to the next.
        self._answers, self._questions = (os.open(p, os.O_RDWR | os.O_NONBLOCK) for p in paths)
        self._unread = b""
        self.begin()

    def begin(self) -> None:
        """Resets the channel for a new module."""
        self.layout: np.dtype[Any] | None = None
        self._function = ""

    def fileno(self) -> int:
        return self._questions

    def question(self) -> Question | None:
        """The next question, if all of it has come."""
        while True:
            line, newline, rest = self._unread.partition(b"\n")
            if newline and not line.startswith(b'{"observation"'):
                self._note(json.loads(line.decode(errors="replace")))
                self._unread = rest
            elif newline and self.layout is not None and len(rest) > (size := self.layout.itemsize):
                self._unread = rest[size + 1 :]
                return Question(rest[:size], self.layout, self._function)
            elif not self._read_more():
                return None

    def answer(self, choice: int) -> None:
        os.write(self._answers, struct.pack("=q", choice))

    def close(self) -> None:
        os.close(self._answers)
        os.close(self._questions)

    def _read_more(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self._questions, _CHUNK)
            return True
        return False

    def _note(self, message: dict[str, Any]) -> None:
        self._function = message.get("context", self._function)
        if "features" in message:
            fields = [
                (each["name"], _TYPES[each["type"]], tuple(n for n in each["shape"] if n > 1))
                for each in message["features"]
            ]
            self.layout = np.dtype(fields)
