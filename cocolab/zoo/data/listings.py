"""The files in a folder or a tar, behind one interface. Nothing is ever unpacked to disk."""

import lzma
import os
import tarfile
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath

from cocolab.errors import FileError, FormatError, InputError

MOST_FILES = 2_000_000  # ImageNet's training set has 1.3 million.
MOST_FILE_BYTES = 2**29
MOST_UNPACKED_BYTES = 2**31
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk, or a member of the tar at `path`."""

    path: Path
    member: str | None = None
    offset: int = 0
    size: int | None = None
    unpacked: bytes | None = field(default=None, repr=False)

    def read(self) -> bytes:
        if self.unpacked is not None:
            return self.unpacked
        # Opened anew each time, so that threads and workers share no position in it.
        try:
            size = self.path.stat().st_size if self.size is None else self.size
            with self.path.open("rb") as file:
                file.seek(self.offset)
                content = file.read(size) if size <= MOST_FILE_BYTES else None
        except OSError as error:
            raise FileError(f"Cannot read {self}: {error.strerror}.") from error
        if content is None:
            raise FormatError(f"{self} is over {MOST_FILE_BYTES >> 20} MiB. Shrink or remove it.")
        return content

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)


Listing = dict[str, File]  # By `tidy` relative name.


def tidy(name: str) -> str:
    """One spelling for a relative path, whichever system wrote it."""
    return str(PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")))


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts)


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES) and not is_hidden(name)


def inside(listing: Listing, folder: str) -> Listing:
    prefix = f"{folder}/"
    return {n.removeprefix(prefix): file for n, file in listing.items() if n.startswith(prefix)}


def of_folder(folder: Path) -> Listing:
    try:
        return _collect(_walk(folder, "", frozenset()), folder)
    except OSError as error:
        raise FileError(f"Cannot list {error.filename}: {error.strerror}.") from error


def of_tar(path: Path) -> Listing:
    try:
        listing = _collect(_members(path), path)
    except (tarfile.TarError, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise FormatError(f"{path} is cut off, damaged or not a tar. Replace it.") from error
    # `tar cf data.tar data` wraps everything in one folder.
    tops = {name.partition("/")[0] for name in listing}
    return (len(tops) == 1 and inside(listing, *tops)) or listing


def _collect(files: Iterator[tuple[str, File]], source: Path) -> Listing:
    found = list(islice(files, MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise InputError(f"{source} holds over {MOST_FILES:,} files. Give a part of it.")
    return {name: file for name, file in found if not is_hidden(name)}


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, File]]:
    # Links are followed, as people build subsets out of them, but never in a circle.
    real = folder.resolve()
    if real in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + tidy(entry.name)
            if not entry.is_dir():
                yield name, File(Path(entry))
            elif not is_hidden(entry.name):
                yield from _walk(Path(entry), f"{name}/", ancestors | {real})


def _members(path: Path) -> Iterator[tuple[str, File]]:
    seen: Listing = {}
    with path.open("rb") as raw, tarfile.open(fileobj=raw) as archive:
        # A compressed stream cannot be read from the middle, so its files are kept in memory.
        compressed = archive.fileobj is not raw
        for member in archive:
            if compressed and member.offset_data + member.size > MOST_UNPACKED_BYTES:
                raise InputError(
                    f"{path} unpacks to over {MOST_UNPACKED_BYTES >> 30} GiB. "
                    "Unpack it, and give the folder."
                )
            name = tidy(member.name).lstrip("/")
            if member.isfile():
                stream = archive.extractfile(member) if compressed else None
                unpacked = stream.read() if stream else None
                seen[member.name] = File(path, name, member.offset_data, member.size, unpacked)
                yield name, seen[member.name]
            elif member.islnk() and member.linkname in seen:
                yield name, seen[member.linkname]
            elif member.issym() and not is_hidden(name):
                raise InputError(f"{name} in {path} is only a link. Pack it again with `tar -h`.")
