"""Pools that run jobs: one at a time, on this machine's threads, or on a Dask cluster."""

import operator
import pickle
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from cocolab.errors import Error, FileError, InputError
from cocolab.support.cores import usable_cores
from cocolab.support.options import whole_number
from cocolab.support.progress import checkpoint, listening, track

Function = Callable[..., Any]

MOST_JOBS = 1024
CONNECTING_SECONDS = 15
_NO_DASK = "A cluster needs Dask and its TLS: pip install 'cocolab[dask]'."


class Failure(NamedTuple):
    """The outcome of a job that raised."""

    error: BaseException

    def __str__(self) -> str:
        return f"{type(self.error).__name__}: {self.error}".strip().partition("\n")[0]


class Pool:
    """Runs jobs, each a call `function(shared, *arguments)`, where `shared` may be large.

    This class runs them in the calling thread, as their outcomes are asked for.
    """

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._jobs: dict[Any, Hashable] = {}  # the label of each

    @property
    def size(self) -> int:
        """How many jobs can run at once."""
        return 1

    @property
    def busy(self) -> int:
        return len(self._jobs)

    def start(self, label: Hashable, function: Function, *arguments: Any) -> None:
        self._jobs[self._submit(function, arguments)] = label

    def next_finished(self) -> tuple[Any, Any]:
        """Wait for any job, and give its label, and its result or its `Failure`."""
        job = self._wait_for_any()
        return self._jobs.pop(job), self._outcome(job)

    def all_finished(self, title: str) -> Iterator[Any]:
        """Wait for each job in order of starting, with a progress bar, and give its outcome."""
        yield from map(self._outcome, track(self._jobs, title))
        self._jobs.clear()

    def close(self) -> None:
        """Cancel the jobs that are left."""
        self._jobs.clear()

    def _submit(self, function: Function, arguments: tuple[Any, ...]) -> Any:
        return partial(_attempt, function, self._shared, arguments)

    def _wait_for_any(self) -> Any:
        return next(iter(self._jobs))

    def _outcome(self, job: Any) -> Any:
        return job()


class ThreadPool(Pool):
    """Runs jobs on threads, which suits those whose work is in a child process."""

    def __init__(self, shared: Any, threads: int) -> None:
        super().__init__(shared)
        self._threads, self._executor = threads, futures.ThreadPoolExecutor(threads)
        self._closed = threading.Event()

    @property
    def size(self) -> int:
        return self._threads

    def close(self) -> None:
        self._closed.set()
        self._executor.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _submit(self, function: Function, arguments: tuple[Any, ...]) -> Any:
        # Pickled, so that each job has its own copy, as on a cluster.
        return self._executor.submit(self._run, function, pickle.dumps(arguments))

    def _wait_for_any(self) -> Any:
        return futures.wait(self._jobs, return_when=futures.FIRST_COMPLETED).done.pop()

    def _outcome(self, job: Any) -> Any:
        return job.result()

    def _run(self, function: Function, arguments: bytes) -> Any:
        # Ctrl-C does not reach a thread, and Python would wait for a long job before it left.
        with listening(self._stop_if_closed):
            return _attempt(function, self._shared, pickle.loads(arguments))

    def _stop_if_closed(self, _: object) -> None:
        if self._closed.is_set():
            raise futures.CancelledError


class _Pickled:
    """A pickled object that passes between workers as it was, whatever jobs have done to it."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pickled, (self._packed,)

    @cached_property
    def contents(self) -> Any:
        try:
            return pickle.loads(self._packed)
        except Exception as error:
            raise InputError(
                f"A worker cannot unpack the work. {Failure(error)}. Give every worker the same "
                "cocolab, and the modules that your own classes and functions come from."
            ) from error


class DaskPool(Pool):
    """Runs jobs on the workers of a Dask cluster, each of which is sent `shared` once."""

    def __init__(self, shared: Any, client: Any) -> None:
        import cloudpickle

        self._client = client
        try:
            packed = cloudpickle.dumps(shared)
        except Exception as error:
            raise InputError(f"The work cannot be sent to the cluster: {error}") from error
        # As a task's result it goes to each worker once, and is made again if they all die.
        # Scattered data would be lost for good.
        super().__init__(self._task(_Pickled, packed))
        self._anchors: list[Any] = []

    @property
    def size(self) -> int:
        return max(1, len(self._client.nthreads()))

    def close(self) -> None:
        if self._client.status == "running":
            self._client.cancel([*self._jobs, *self._anchors, self._shared])
        super().close()

    def _submit(self, function: Function, arguments: tuple[Any, ...]) -> Any:
        # Dask drops the copies that no task waits for, as between two jobs. These wait for ever.
        for _ in range(self.size - len(self._anchors)):
            self._anchors.append(self._task(id, self._shared, resources={"cocolab-never": 1}))
        # Pickled, or Dask would search the arguments for tasks of its own, and rebuild tuples.
        return self._task(_run_on_worker, function, self._shared, pickle.dumps(arguments))

    def _wait_for_any(self) -> Any:
        from distributed import wait

        while True:
            checkpoint()
            with suppress(TimeoutError):
                return next(iter(wait(list(self._jobs), 1, return_when="FIRST_COMPLETED").done))

    def _outcome(self, job: Any) -> Any:
        from distributed import KilledWorker

        try:
            return job.result()
        except KilledWorker:  # Dask has already tried it on others
            return Failure(Error("Every worker that tried it died. It may need more memory."))

    def _task(self, *call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, pure=False, **options)


def _attempt(function: Function, shared: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        return function(shared, *arguments)
    except Exception as error:  # it may be the user's own code
        return Failure(error)


def _run_on_worker(function: Function, shared: _Pickled, arguments: bytes) -> Any:
    outcome = _attempt(function, shared.contents, pickle.loads(arguments))
    try:  # not every exception survives being sent back
        return pickle.loads(pickle.dumps(outcome)) if isinstance(outcome, Failure) else outcome
    except Exception:
        return Failure(Error(str(outcome)))


def open_pool(shared: Any, client: Any, *, threads: int = 0) -> "closing[Pool]":
    """A pool for a `with`: on the client's cluster, or else on so many threads, or else serial."""
    require_client(client)
    if client is not None:
        return closing(DaskPool(shared, client))
    return closing(ThreadPool(shared, threads) if threads else Pool(shared))


class Workers:
    """Maps functions on a pool of `jobs` threads or on a cluster, and notes the jobs that fail."""

    def __init__(self, jobs: int | None, client: Any, *, tolerated: type[Exception]) -> None:
        require_client(client)
        self._jobs = usable_cores() if jobs is None else whole_number("jobs", jobs, 1, MOST_JOBS)
        self._client, self._tolerated = client, tolerated
        self.failures: list[Exception] = []

    def map(self, title: str, function: Function, arguments: Iterable[Any]) -> list[Any]:
        """Each `function(*arguments)`, in order, or None where it raised a tolerated error."""
        with open_pool(function, self._client, threads=self._jobs) as pool:
            for each in arguments:
                pool.start(None, operator.call, *each)
            return list(map(self._result, pool.all_finished(title)))

    def _result(self, outcome: Any) -> Any:
        if not isinstance(outcome, Failure):
            return outcome
        if not isinstance(outcome.error, self._tolerated):
            raise outcome.error
        self.failures.append(outcome.error)
        return None


def require_client(client: Any) -> None:
    if client is not None and not all(hasattr(client, name) for name in ("submit", "nthreads")):
        raise InputError(f"client must be a dask.distributed.Client, not {client!r:.60}.")


@contextmanager
def connected(scheduler: str | None, workers: int | None) -> Iterator[Any]:
    """A client of the scheduler at this address, or of so many workers here, or None."""
    if scheduler is not None and workers is not None:
        raise InputError("Give --scheduler or --workers, not both.")
    if scheduler is None and workers is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError(_NO_DASK) from None
    if workers is not None:
        with _private_cluster(workers) as cluster, Client(cluster) as client:
            yield client
        return
    try:
        client = Client(scheduler, timeout=CONNECTING_SECONDS)
    except (OSError, ValueError) as error:
        raise FileError(f"No Dask scheduler answers at {scheduler!r}: {error}") from error
    with client:
        yield client


@contextmanager
def _private_cluster(workers: int) -> Iterator[Any]:
    """Worker processes that no other user of this machine can reach.

    Whoever joins a scheduler can run code on it, and loopback is open to all local users. So each
    connection must show a certificate that is made for this cluster alone.
    """
    import dask
    from distributed import LocalCluster, Security

    try:
        security = Security.temporary()
    except ImportError:
        raise InputError(_NO_DASK) from None
    with tempfile.TemporaryDirectory(prefix="cocolab-", ignore_cleanup_errors=True) as folder:
        settings: dict[str, Any] = {
            # Dask serves HTTP, with no certificate, even without a dashboard. Give it no pages.
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "temporary-directory": folder,  # workers import from it
        }
        options: dict[str, Any] = {
            "host": "127.0.0.1",
            "protocol": "tls://",
            "security": security,
            "dashboard_address": None,
            "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
            "threads_per_worker": 1,
            "memory_limit": 0,
        }
        with dask.config.set(settings), LocalCluster(n_workers=workers, **options) as cluster:
            yield cluster
