"""Progress bars, shown only for work that turns out to be long."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def track(items: Iterable[Item], label: str, *, total: int | None = None) -> Iterable[Item]:
    """The items, with a bar in a terminal or notebook once a second has passed."""
    return tqdm(items, desc=label, total=total, delay=1, leave=False, disable=None)
