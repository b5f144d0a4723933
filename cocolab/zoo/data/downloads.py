"""Where named datasets are kept, and how a missing one is fetched."""

import os
import sys
from pathlib import Path

from cocolab.errors import FileError, FormatError
from cocolab.support.files import cache_folder

TIMEOUT_SECONDS = 20


def places(name: str, *installed: Path) -> list[Path]:
    """Where to look for a dataset, in order: $COCOLAB_DATA, the system's copies, the cache."""
    root = os.environ.get("COCOLAB_DATA")
    chosen = [Path(root).expanduser() / name] if root else []
    return [*chosen, *installed, cache_folder("datasets") / name]


def download(dataset: str, address: str, checksum: str, name: str = "") -> Path:
    """Fetch one file into the dataset's folder in the cache. It is kept only if it is whole."""
    import pooch  # Slow to import, and seldom needed.

    folder, name = cache_folder("datasets") / dataset, name or address.rpartition("/")[2]
    remedy = f"Try again, or put a copy of {name} in {folder}."
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(address, checksum, name, folder, downloader=downloader))
    except OSError as error:
        raise FileError(f"Cannot download {address} ({type(error).__name__}). {remedy}") from error
    except ValueError as error:
        raise FormatError(f"What came from {address} has the wrong checksum. {remedy}") from error
