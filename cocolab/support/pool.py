"""Runs methods of one large object: here, or on the workers of a Dask cluster."""

import pickle
import tempfile
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from cocolab.errors import Error, FileError, InputError

CONNECTING_SECONDS = 15
_NO_DASK = "A cluster needs Dask and its TLS: pip install 'cocolab[dask]'."


class Failure(NamedTuple):
    error: BaseException

    def __str__(self) -> str:
        return f"{type(self.error).__name__}: {self.error}".strip().partition("\n")[0]


class Pool:
    """Here, one job at a time. `function(shared, *arguments)` is a job, and has a label."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._jobs: dict[Any, Any] = {}

    @property
    def hands(self) -> int:
        """How many jobs can run at once."""
        return 1

    @property
    def busy(self) -> int:
        return len(self._jobs)

    def start(self, label: Hashable, function: Callable[..., Any], *arguments: Any) -> None:
        self._jobs[label] = function, arguments

    def next_finished(self) -> tuple[Any, Any]:
        """A job's label, and its result or its `Failure`."""
        label = next(iter(self._jobs))
        function, arguments = self._jobs.pop(label)
        try:
            return label, function(self._shared, *arguments)
        except Exception as error:  # it may be the user's own code
            return label, Failure(error)

    def dismiss(self) -> None:
        self._jobs.clear()


class _Parcel:
    """Passes between workers as it was packed, whatever their jobs have since done to it."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self._packed,)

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
    def __init__(self, shared: Any, client: Any) -> None:
        import cloudpickle

        self._client = client
        try:
            packed = cloudpickle.dumps(shared)
        except Exception as error:
            raise InputError(f"The work cannot be sent to the cluster: {error}") from error
        # As a task's result it goes to each worker once, and is made again if they all die.
        # Scattered data would be lost for good.
        super().__init__(self._submit(_Parcel, packed))
        self._anchors: list[Any] = []

    @property
    def hands(self) -> int:
        return max(1, len(self._client.nthreads()))

    def start(self, label: Hashable, function: Callable[..., Any], *arguments: Any) -> None:
        # Dask drops the copies that no task waits for, as between two jobs. These wait for ever.
        for _ in range(self.hands - len(self._anchors)):
            self._anchors.append(self._submit(id, self._shared, resources={"cocolab-never": 1}))
        # Pickled, or Dask would search the arguments for tasks of its own, and rebuild tuples.
        self._jobs[self._submit(_call, function, self._shared, pickle.dumps(arguments))] = label

    def next_finished(self) -> tuple[Any, Any]:
        from distributed import KilledWorker, wait

        future = next(iter(wait(list(self._jobs), return_when="FIRST_COMPLETED").done))
        label = self._jobs.pop(future)
        try:
            return label, future.result()
        except KilledWorker:  # Dask has already tried it on others
            return label, Failure(
                Error("Every worker that tried it died. It may need more memory.")
            )

    def dismiss(self) -> None:
        if self._client.status == "running":
            self._client.cancel([*self._jobs, *self._anchors, self._shared])
        super().dismiss()

    def _submit(self, *call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, pure=False, **options)


def _call(function: Callable[..., Any], parcel: _Parcel, arguments: bytes) -> Any:
    shared = parcel.contents
    try:
        return function(shared, *pickle.loads(arguments))
    except Exception as error:
        try:  # not every exception survives the journey back
            return pickle.loads(pickle.dumps(Failure(error)))
        except Exception:
            return Failure(Error(str(Failure(error))))


@contextmanager
def crew_for(shared: Any, client: Any) -> Iterator[Pool]:
    require_client(client)
    crew = Pool(shared) if client is None else DaskPool(shared, client)
    try:
        yield crew
    finally:
        crew.dismiss()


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
