"""Runs jobs that compile: on this machine's cores, or on a Dask cluster."""

import pickle
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

from cocolab.errors import InputError
from cocolab.mlgo.llvm.process import CompilerError
from cocolab.support.cores import usable_cores
from cocolab.support.options import whole_number
from cocolab.support.progress import listening, track

MOST_JOBS = 1024


class Workers:
    def __init__(self, jobs: int | None = None, client: Any = None) -> None:
        if client is not None and not hasattr(client, "get_executor"):
            raise InputError(f"client must be a dask.distributed.Client, not {client!r:.60}.")
        self._jobs = usable_cores() if jobs is None else whole_number("jobs", jobs, 1, MOST_JOBS)
        self._client = client
        self.failures: list[CompilerError] = []

    def map(self, label: str, job: Callable[..., Any], arguments: Iterable[Any]) -> list[Any]:
        """Each `job(*arguments)`, in order. Where LLVM failed, None, and the rest go on."""
        # Threads will do here, as the work is in their child processes.
        is_here = self._client is None
        pool = ThreadPoolExecutor(self._jobs) if is_here else self._client.get_executor(pure=False)
        is_over = threading.Event()
        attempt = partial(_attempt_until, is_over) if is_here else _attempt
        # Pickled, or Dask would search the arguments for tasks of its own.
        futures = [pool.submit(attempt, pickle.dumps((job, each))) for each in arguments]
        try:
            outcomes = [future.result() for future in track(futures, label)]
        finally:
            is_over.set()
            for future in futures:
                future.cancel()
            pool.shutdown(wait=False)
        self.failures += [each for each in outcomes if isinstance(each, CompilerError)]
        return [None if isinstance(each, CompilerError) else each for each in outcomes]


def _attempt_until(is_over: threading.Event, packed: bytes) -> Any:
    """Ctrl-C does not reach a thread, and Python would wait for a whole search before it left."""

    def stop_if_over(_: object) -> None:
        if is_over.is_set():
            raise CancelledError

    with listening(stop_if_over):
        return _attempt(packed)


def _attempt(packed: bytes) -> Any:
    job, arguments = pickle.loads(packed)
    try:
        return job(*arguments)
    except CompilerError as error:
        return error
