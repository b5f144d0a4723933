"""Remembers what has been worked out from a stored weight, for as long as that is kept."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cocolab.storage import Storage

_KEPT = 3  # for each weight

Result = TypeVar("Result")


def once_for_each_weight(function: Callable[..., Result]) -> Callable[..., Result]:
    """For `function(storage, *settings)`. The plans for other lengths then share its result."""
    known: WeakKeyDictionary[Storage, dict[Any, Result]] = WeakKeyDictionary()

    @wraps(function)
    def remembering(storage: Storage, *settings: Any) -> Result:
        results = known.setdefault(storage, {})
        results[settings] = results.pop(settings, None) or function(storage, *settings)
        if len(results) > _KEPT:
            del results[next(iter(results))]
        return results[settings]

    return remembering
