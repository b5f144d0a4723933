"""LLVM in a child process, which is kept from one module to the next unless it goes wrong."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections import defaultdict
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from cocolab.errors import Error
from cocolab.mlgo.llvm.channel import Channel, Question, require_fifos

MODULES_PER_PROCESS = 300  # LLVM does not give back all of its memory
_CHILD = Path(__file__).with_name("child.py")
_MOST_QUOTED = 2000  # characters of LLVM's own message


class CompilerError(Error):
    """LLVM refused a module, crashed or hung."""


class Llvm:
    """LLVM in a child process.

    `begin` a module, and `answer` each `question` until there is none. `output` is then set.
    """

    def __init__(self, options: tuple[str, ...]) -> None:
        require_fifos()
        self._home = os.getpid(), options
        self._modules = 0
        self.output = b""
        with ExitStack() as resources:
            folder = Path(tempfile.mkdtemp(prefix="cocolab-llvm-"))
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            self.channel = Channel(folder / "channel")
            resources.callback(self.channel.close)
            self._stderr = resources.enter_context((folder / "stderr").open("a+b", buffering=0))
            self._pipe, theirs = map(resources.enter_context, Pipe())
            arguments = [each.replace("{channel}", str(folder / "channel")) for each in options]
            self.child = subprocess.Popen(
                [sys.executable, "-P", _CHILD, str(theirs.fileno()), folder, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent
            )
            resources.enter_context(self.child)
            resources.callback(self.child.kill)
            theirs.close()
            self.close = weakref.finalize(self, _release, os.getpid(), resources.pop_all())
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)
        self._poll.register(self.channel, select.POLLIN)

    @classmethod
    def borrow(cls, options: tuple[str, ...]) -> "Llvm":
        with suppress(IndexError):  # a list's pop is atomic, so threads need no lock
            while True:
                if (llvm := _idle[os.getpid(), options].pop()).child.poll() is None:
                    return llvm
        return cls(options)

    def give_back(self) -> None:
        """Keeps the process for another module. One that is part way through must be closed."""
        if self._modules >= MODULES_PER_PROCESS:
            self.close()
        else:
            _idle[self._home].append(self)

    def begin(self, code: bytes, settings: dict[str, Any], seconds: float) -> dict[str, str]:
        """Sends a module, and gives its functions' linkages.

        `seconds` limits LLVM's own time, not the answerer's.
        """
        self._modules += 1
        self._limit, self._waited, self._printed = seconds, 0.0, 0
        self._stderr.truncate(0)
        try:
            self._pipe.send((code, settings))
        except OSError:
            raise self._crash() from None
        self._wait()
        self.channel.begin()
        return self._reply()

    def question(self) -> Question | None:
        while True:
            has_replied = self._wait()
            if (question := self.channel.question()) is not None:
                return question
            if has_replied:
                self.output = self._reply()
                return None

    def printed(self) -> bytes:
        """What it has written to stderr since the last call."""
        size = os.fstat(self._stderr.fileno()).st_size
        text = os.pread(self._stderr.fileno(), size - self._printed, self._printed)
        self._printed += len(text)
        return text

    def _wait(self) -> bool:
        start = time.monotonic()
        ready = self._poll.poll(1000 * max(0.0, self._limit - self._waited))
        self._waited += time.monotonic() - start
        if not ready:
            raise CompilerError(f"LLVM did not finish in {self._limit:g} seconds.")
        return any(descriptor == self._pipe.fileno() for descriptor, _ in ready)

    def _reply(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        if isinstance(reply, str):
            raise CompilerError(f"LLVM refuses it: {reply.strip()[:_MOST_QUOTED]}")
        return reply

    def _crash(self) -> CompilerError:
        status = self.child.wait()
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        lines = self.printed().decode(errors="replace").splitlines()
        said = "\n".join(line for line in lines if not line.startswith(("BISECT", "remark")))
        return CompilerError(f"LLVM ended ({cause}). {said[-_MOST_QUOTED:]}".strip())


def _release(owner: int, resources: ExitStack) -> None:
    if os.getpid() == owner:  # a fork must leave its parent's children alone
        resources.close()


_idle: defaultdict[tuple[int, tuple[str, ...]], list[Llvm]] = defaultdict(list)
