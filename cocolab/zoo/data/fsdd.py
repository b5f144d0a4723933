"""The Free Spoken Digit Dataset (Jackson and others): six speakers say each digit 50 times."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from cocolab.errors import FileError, InputError
from cocolab.zoo.data import downloads, listings, sound
from cocolab.zoo.data.samples import Samples, Transform
from cocolab.zoo.preprocessing import Preprocessing

HOME = "https://github.com/Jakobovski/free-spoken-digit-dataset"
NAME = re.compile(r"(?P<digit>\d)_[^_]+_(?P<take>\d+)\.wav")
TEST_TAKES = range(5)  # As its authors define them.


def load(split: str, transform: Transform | None) -> Samples:
    """A split's recordings by take, so that any run of 60 has every speaker's every digit."""
    if isinstance(transform, Preprocessing):
        raise InputError("fsdd is sound, and a Preprocessing is for pictures. Leave it out.")
    recordings = _locate(split)
    names = sorted(recordings, key=lambda name: (_number(name, "take"), name))
    files, digits = [recordings[name] for name in names], [_number(n, "digit") for n in names]
    return Samples("fsdd", files, sound.read_wav, transform or sound.log_mel, digits)


def _locate(split: str) -> listings.Listing:
    folders = downloads.places("fsdd")
    for listing in _listings(folders):
        files = {PurePosixPath(name).name: file for name, file in listing.items()}
        if found := {name: file for name, file in files.items() if _split_of(name) == split}:
            return found
    # Its authors publish no checksum, and nothing is downloaded without one.
    raise FileError(
        f"No {split} recordings of fsdd under $COCOLAB_DATA or in the cache. "
        f"Fetch them with: git clone {HOME} {folders[-1]}"
    )


def _listings(folders: list[Path]) -> Iterator[listings.Listing]:
    for folder in filter(Path.is_dir, folders):
        yield listings.of_folder(folder)
        yield from (listings.of_tar(p) for p in sorted(folder.iterdir()) if listings.is_tar(p.name))


def _split_of(name: str) -> str | None:
    if not NAME.fullmatch(name):
        return None
    return "test" if _number(name, "take") in TEST_TAKES else "train"


def _number(name: str, part: str) -> int:
    return int(next(NAME.finditer(name))[part])
