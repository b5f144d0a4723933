"""Bounded caches in memory, kept in plain dicts, which copy and pickle with their owners."""

from collections.abc import Callable
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_MISSING: Any = object()


def cached(cache: dict[Key, Value], key: Key, make: Callable[[], Value], *, size: int) -> Value:
    """The key's value, made if it is missing. Only the `size` most recently used are kept."""
    value = cache.pop(key, _MISSING)  # to put it back as the newest
    cache[key] = value = make() if value is _MISSING else value
    for oldest in list(cache)[:-size]:
        cache.pop(oldest, None)  # another thread may have dropped it
    return value
