"""Fetch a project's source archive, and unpack it without running any of it."""

import hashlib
import io
import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath, PureWindowsPath

from cocolab.errors import FileError, FormatError
from cocolab.mlgo.corpus.catalogue import Project
from cocolab.support.files import cache_folder, write_whole


def unpack(project: Project, folder: Path) -> Path:
    """Unpack the archive's plain files into `folder`, and return the library's root there."""
    with tarfile.open(fileobj=io.BytesIO(_archive(project))) as archive:
        for member in archive:
            if not member.isfile() or not (content := archive.extractfile(member)):
                continue  # Links are never made, so nothing can be written through one.
            strictest = PureWindowsPath(member.name)  # It knows both separators, and drives.
            if strictest.anchor or ".." in strictest.parts:
                raise FormatError(f"{project.package} holds a path that leads out: {member.name}")
            path = folder.joinpath(*PurePosixPath(member.name).parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.read())
    root = folder / project.root
    for copy, original in project.copies.items():
        shutil.copyfile(root / original, root / copy)
    for name, text in project.deletions.items():
        (root / name).write_bytes((root / name).read_bytes().replace(text.encode(), b""))
    return root


def _archive(project: Project) -> bytes:
    path = cache_folder("corpus") / "sources" / f"{project.package.replace('==', '-')}.tar.gz"
    if path.is_file() and _is_right(contents := path.read_bytes(), project):
        return contents
    advice = f"Try again: what is built is kept. Or save its source archive as {path}."
    try:
        contents = _downloaded(project.package)
    except Exception as error:  # The client's errors have no common base.
        raise FileError(f"Cannot download {project.package}: {error}. {advice}") from error
    if not _is_right(contents, project):
        raise FileError(f"{project.package} came with the wrong checksum. {advice}")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, contents)
    return contents


def _is_right(contents: bytes, project: Project) -> bool:
    return hashlib.sha256(contents).hexdigest() == project.sha256


def _downloaded(package: str) -> bytes:
    """A package's source archive, by unearth, because `pip download` would run its setup.py."""
    from unearth import PackageFinder  # Slow to import, and seldom needed.

    indexes = os.environ.get("PIP_INDEX_URL", "").split()
    finder = PackageFinder(index_urls=indexes, no_binary=[":all:"], ignore_compatibility=True)
    if (found := finder.find_best_match(package).best) is None:
        raise LookupError("the package index does not answer, or lacks it")
    with finder.session.get_stream(found.link.normalized) as response:
        response.raise_for_status()
        return b"".join(response.iter_bytes())
