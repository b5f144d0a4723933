"""Which folder, or which value in a table, holds a split. No two splits get the same one."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from cocolab.errors import InputError

SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPELLINGS)})(?=(set|data|images)?(?![a-z]))")


class NoSuchSplit(InputError):
    """The data is sound, but lacks the split that was asked for."""


def split_of(name: str) -> str | None:
    """The split that a name speaks of, as `val`, `training_set` and `seg_test` do."""
    found = {SPELLINGS[match[1]] for match in _WORD.finditer(name.lower())}
    return found.pop() if len(found) == 1 else None


def among(names: Collection[str]) -> dict[str, list[str]]:
    """For each split, the names that hold it. Nothing if they are classes, such as `test_tube`."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in filter(split_of, names):
        families[_WORD.sub("", name.lower())].append(name)
    # Beside other folders, splits are known by being named alike: "train" beside "bus" is a class.
    are_all = all(map(split_of, names))
    splits = defaultdict(list)
    for family in families.values():
        for name in family if are_all or len(set(map(split_of, family))) > 1 else ():
            splits[str(split_of(name))].append(name)
    return dict(splits)


def choose(splits: dict[str, list[str]], split: str | None, source: object) -> str:
    """The name that holds the split. With none asked for: the test split, or else `val`."""
    wanted = split or ("val" if "val" in splits and "test" not in splits else "test")
    if wanted not in splits:
        raise NoSuchSplit(f"{source} has no {wanted} split. It has: {', '.join(sorted(splits))}.")
    if len(splits[wanted]) > 1:
        both = " and ".join(sorted(splits[wanted]))
        raise InputError(f"{source} has its {wanted} split in {both}. Give the one that you mean.")
    return splits[wanted][0]


def require_whole_is(split: str | None, path: Path) -> None:
    """Refuses any split of undivided data but the one in its name, or else the test split."""
    if split not in (None, split_of(path.resolve().name) or "test"):
        raise NoSuchSplit(
            f"{path} is not divided, so it has no {split} split apart from the rest. Leave split "
            "out to read all of it, or keep each split in its own folder or file, named after it."
        )
