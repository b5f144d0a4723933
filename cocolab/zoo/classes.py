"""From the names of classes to the indices of a network's outputs."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from cocolab.errors import InputError
from cocolab.options import suggest, whole_number
from cocolab.zoo.listings import tidy

# The network's class names in the order of its outputs, or each name's index.
Classes = Sequence[str] | Mapping[str, int]

MOST_CLASSES = 10**9
WORDNET_IDS = Path(__file__).with_name("bundled") / "imagenet-wordnet-ids.txt"


def is_index(name: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", name) is not None


def indices(names: Collection[str], classes: Classes | None) -> dict[str, int] | None:
    """Each name's index, as the user or the names themselves give it. `None` if neither does."""
    if classes is not None:
        stated = _stated(classes)
        if unknown := sorted(set(names) - set(stated)):
            advice = suggest(unknown[0], list(stated))
            raise InputError(f"The data has a class {unknown[0]!r} that classes= lacks. {advice}")
        return stated
    if all(map(is_index, names)):
        return {name: int(name) for name in names}
    return _imagenet() if all(name in _imagenet() for name in names) else None


def _stated(classes: Classes) -> dict[str, int]:
    if isinstance(classes, Mapping):
        return {
            tidy(str(name)): whole_number(f"The index of class {name!r}", index, 0, MOST_CLASSES)
            for name, index in classes.items()
        }
    if isinstance(classes, str | set) or not isinstance(classes, Iterable):
        raise InputError(
            "classes must list the network's class names in the order of its outputs, "
            f"or map each name to its index, not be {classes!r}."
        )
    names = [tidy(str(name)) for name in classes]
    if len(set(names)) != len(names):
        raise InputError("classes lists a name twice. Map each name to its index instead.")
    return {name: index for index, name in enumerate(names)}


@functools.cache
def _imagenet() -> dict[str, int]:
    return {name: index for index, name in enumerate(WORDNET_IDS.read_text("ascii").split())}
