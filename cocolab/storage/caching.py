"""Caches what is computed from a stored weight, for as long as that weight is alive."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cocolab.storage.arrays import Storage
from cocolab.support.caching import cached

_KEPT = 3  # for each weight

Result = TypeVar("Result")


def once_for_each_weight(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache `function(storage, *settings)`, so that the plans for other lengths share a result."""
    known: WeakKeyDictionary[Storage, dict[Any, Result]] = WeakKeyDictionary()

    @wraps(function)
    def once(storage: Storage, *settings: Any) -> Result:
        results = known.setdefault(storage, {})
        return cached(results, settings, partial(function, storage, *settings), size=_KEPT)

    return once
