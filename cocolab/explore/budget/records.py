"""What a search has measured so far, so that it goes on after a kill or with another budget."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cocolab.support.digests import digest_of
from cocolab.support.records import RecordStore

Value = TypeVar("Value")

_STORE = RecordStore(version=1)


class Records:
    """Holds plain values by key: in memory, and in a folder if there is one.

    Without `resume`, the folder is written but not read.
    """

    def __init__(self, folder: Path | None = None, *, resume: bool = True) -> None:
        self._folder, self._resumes, self._known = folder, resume, dict[str, Any]()

    def get(self, key: Sequence[Any]) -> Any:
        """The value under the key, or None."""
        name = digest_of(key)
        if name not in self._known and self._folder and self._resumes:
            return _STORE.read(self._folder / f"{name}.json", lambda record: record["value"])
        return self._known.get(name)

    def put(self, key: Sequence[Any], value: Any) -> None:
        self._known[name := digest_of(key)] = value
        if self._folder:
            _STORE.write(self._folder / f"{name}.json", {"value": value})

    def recall(self, key: Sequence[Any], work: Callable[[], Value]) -> Value:
        """The value under the key, which `work` gives if there is none yet."""
        if (value := self.get(key)) is None:
            self.put(key, value := work())
        return value
