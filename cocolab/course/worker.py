"""A child process in which a student's code may crash or loop for ever."""

import atexit
import contextlib
import faulthandler
import io
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

import cloudpickle

from cocolab.course import bounds
from cocolab.errors import Error

SECONDS = 60.0  # far more than any answer needs, so that nothing is graded on its speed
ENDLESS = "It did not finish, and was stopped. Is there a loop that never ends?"
CRASHED = "It ended the process that ran it. Does it write outside an array?"
_GRACE = 10  # for the child to start, and to give its own account of an endless loop
_MOST_PRINTED = 5000
_replies: IO[bytes] | None = None  # in the child


class Stopped(Error):
    """The child crashed or ran out of time. `note` is the last that it left."""

    note = ""


class ChildProcess:
    """Runs functions in a process, which starts when first needed and again after a stop."""

    def __init__(
        self, folder: str | None = None, environment: Mapping[str, str] = os.environ
    ) -> None:
        self._folder, self._environment = folder, environment
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self, function: Callable[..., Any], *arguments: Any, seconds: float = 0, quiet: bool = False
    ) -> Any:
        """What the function returns or raises in the child. What it prints is printed here."""
        seconds = seconds or SECONDS + _GRACE
        request = pickle.dumps((seconds, cloudpickle.dumps((function, arguments))))
        try:
            failed, result, printed = self._exchange(request, seconds)
        except BaseException:  # an interrupt too, or the reply would answer the next request
            self.stop()
            raise
        print("" if quiet else printed, end="")
        if failed:
            raise result
        return result

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]
            process.wait()

    def _exchange(self, request: bytes, seconds: float) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):  # its exit is then the next message
            self._process.stdin.write(request)
            self._process.stdin.flush()
        stopped = Stopped(CRASHED)
        try:
            while isinstance(message := self._messages.get(timeout=seconds), str):
                stopped.note = message
        except queue.Empty:
            stopped.args, message = (ENDLESS,), None
        if message is None:
            raise stopped
        return pickle.loads(message)

    def _start(self) -> None:
        self.stop()
        # multiprocessing would fork a process that has threads, or else run `__main__` again.
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        paths = os.pathsep.join(filter(None, sys.path))
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self._folder,
            env={**self._environment, "PYTHONPATH": paths, "MPLBACKEND": "agg"},
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        ends = self._process.stdout, self._messages
        threading.Thread(target=_listen, args=ends, daemon=True).start()
        if self._messages.get() is None:
            raise Error("A second Python process could not be started.")


SHARED_CHILD = ChildProcess()
atexit.register(SHARED_CHILD.stop)


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in a process whose crash or endless loop is only an error here.

    It works on copies of the arguments. A Numba function gets bounds checks.
    """
    return SHARED_CHILD.run(_with_bounds_checks, function, *arguments)


def _with_bounds_checks(function: Callable[..., Any], *arguments: Any) -> Any:
    return bounds.call(bounds.checked(function), *arguments)


def note(text: str) -> None:
    """In the child: says what is about to be tried, in case it is the last thing."""
    _send(text)


def serve() -> None:
    global _replies
    requests, _replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # `input` and `print` must not touch the messages
        os.dup2(nowhere, stream)
    note("ready")
    with contextlib.suppress(EOFError):
        while True:
            seconds, work = pickle.load(requests)
            # If the parent is killed, nobody else would end an endless loop.
            faulthandler.dump_traceback_later(2 * seconds + _GRACE, exit=True, file=nowhere)
            _send(_reply_to(work))
            faulthandler.cancel_dump_traceback_later()


class _Printed(io.StringIO):
    def write(self, text: str) -> int:
        return super().write(text[: max(0, _MOST_PRINTED - self.tell())])


def _reply_to(work: bytes) -> bytes:
    with contextlib.redirect_stdout(_Printed()) as printed:
        try:
            function, arguments = pickle.loads(work)
            return cloudpickle.dumps((False, function(*arguments), printed.getvalue()))
        except Exception as error:
            plain = type(error).__module__ in ("builtins", Error.__module__)
            sent = error if plain else Error(f"{type(error).__name__}: {error}")
            return cloudpickle.dumps((True, sent, printed.getvalue()))


def _send(message: str | bytes) -> None:
    if _replies:
        pickle.dump(message, _replies)
        _replies.flush()


def _listen(pipe: IO[bytes], messages: "queue.SimpleQueue[Any]") -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(None)
