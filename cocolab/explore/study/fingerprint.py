"""Names by which a study's results are found again."""

import hashlib
import itertools
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cocolab.batches import POOL, batches, count, pool_size
from cocolab.explore.study.provenance import hardware
from cocolab.explore.study.study import Study
from cocolab.measure.metrics import Directed
from cocolab.support.digests import digest_of
from cocolab.support.progress import track

_DEEPEST, _CALIBRATION_PROBES = 6, 64


def fingerprint(study: Study, *more: Any, trains: bool = False, versions: bool = True) -> str:
    """A digest of the study's network, data, functions and processor, the same in any process.

    Training reads all of the calibration data, and other methods only its pool. `versions` is
    as for `digest_of`.
    """
    graph, data = study.graph, study.calibration
    parts = [repr(graph.nodes), graph.constants, study.metric, study.pruning, *hardware(), *more]
    samples = [study.scorer.batches("Reading the data")]
    if data is not None:
        parts += [study.calibration_samples, count(data)]
        pools = sorted({POOL, pool_size(study.calibration_samples)})
        for limit in [None] if trains else pools:
            samples.append(track(batches(data, 1, limit=limit), "Reading the calibration data"))
    everything = itertools.chain(parts, map(tuple, itertools.chain(*samples)))
    return digest_of(everything, versions=versions)


def history_name(study: Study) -> str:
    """The name under which cocolab 0.1 saved a workbench's rows. It must never change.

    It comes from an outline of the study, which misses a mended sample or helper function. So it
    serves to find those rows, and not to trust them.
    """
    graph, metric = study.graph, study.metric
    metric = metric.function if isinstance(metric, Directed) else metric
    parts: list[Any] = [repr(graph.nodes), graph.constants, metric, study.pruning, *hardware()]
    if study.calibration is not None:
        parts += [
            study.calibration_samples,
            count(study.calibration),
            *batches(study.calibration, limit=_CALIBRATION_PROBES),
        ]
    digest = hashlib.sha256()
    for part in itertools.chain(parts, study.scorer.batches("Reading the data")):
        for piece in _outline(part, _DEEPEST):
            digest.update(piece)
    return digest.hexdigest()[:24]


def _outline(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__).encode()
        for part in _parts(value) if depth else ():
            yield from _outline(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    """What a value holds. For a function, that includes the globals that it names."""
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, range | slice | PurePath):
        return [repr(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        closed = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                closed.append(cell.cell_contents)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *closed, *named]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType | type):
        return []
    return [getattr(value, "__dict__", None), vars(type(value)).get("__call__")]


def _names_in(code: types.CodeType) -> list[str]:
    """The names that code uses, with those of the functions and comprehensions inside it."""
    inner = (value for value in code.co_consts if isinstance(value, types.CodeType))
    return [*code.co_names, *(name for part in inner for name in _names_in(part))]
