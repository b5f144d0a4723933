"""Pictures in a folder or a tar: in class folders, beside a `labels.csv`, or loose."""

from collections.abc import Collection
from pathlib import Path

from PIL import Image

from cocolab.errors import FormatError, InputError
from cocolab.zoo import label_tables, listings, pictures
from cocolab.zoo.classes import Classes, indices, is_index
from cocolab.zoo.listings import File, Listing
from cocolab.zoo.samples import Samples, Transform

TABLE = "labels.csv"
# The folders that may hold each split, the best first.
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


def load(path: Path, split: str, transform: Transform, classes: Classes | None) -> Samples:
    listing = _list(path, split)
    if table := _table(listing):
        files, names = _from_table(table, listing, classes)
    else:
        files, names = _from_layout(path, listing)
    if not files:
        raise FormatError(f"{table or path} has no pictures in it. Give a folder or tar that has.")
    samples = Samples(path.resolve().name, files, _open_picture, transform)
    if names:
        index = indices(set(names), classes)
        if index is None:
            samples.sorted_classes = tuple(sorted(set(names)))
            index = {name: place for place, name in enumerate(samples.sorted_classes)}
        samples.labels = [index[name] for name in names]
    elif classes is not None:
        raise InputError(f"classes= was given, but {path} has no class folders and no {TABLE}.")
    return samples


def _open_picture(file: File) -> Image.Image:
    return pictures.decode(file.read(), str(file))


def _list(path: Path, split: str) -> Listing:
    if not path.is_dir():
        listing = listings.of_tar(path)
        folder = _split_folder(path, {name.partition("/")[0] for name in listing}, split)
        return listings.inside(listing, folder) if folder else listing
    # The split is chosen before the walk, to spare a million training files that are not wanted.
    folder = _split_folder(path, [child.name for child in path.glob("*")], split)
    listing = listings.of_folder(path / folder)
    archives = [file.path for name, file in listing.items() if listings.is_tar(name)]
    if len(archives) == 1 and not any(map(pictures.is_picture, listing)):
        return _list(archives[0], split) | listing
    return listing


def _split_folder(path: Path, children: Collection[str], split: str) -> str:
    """The sub-folder that holds the split, or nothing if the data is not divided into splits."""
    present = {child.lower(): child for child in children if not listings.is_hidden(child)}
    known = {name for names in SPLIT_FOLDERS.values() for name in names}
    splits = known.intersection(present)
    # Alone among other folders, such a name is a class: "train" beside "bus" and "car".
    others = [name for name in present if name not in known and "." not in name]
    if not splits or TABLE in present or (len(splits) == 1 and others):
        return ""
    for name in SPLIT_FOLDERS[split]:
        if name in present:
            return present[name]
    raise InputError(f"{path} has no {split} split. It has: {', '.join(sorted(splits))}.")


def _table(listing: Listing) -> File | None:
    return next((file for name, file in listing.items() if name.lower() == TABLE), None)


def _from_layout(path: Path, listing: Listing) -> tuple[list[File], list[str]]:
    """The pictures, and for each the name of its class folder if there are such folders."""
    found = sorted(filter(pictures.is_picture, listing))
    names = [name.partition("/")[0] for name in found if "/" in name]
    if names and len(names) != len(found):
        loose = next(name for name in found if "/" not in name)
        raise FormatError(
            f"{path} has pictures in class folders, such as {names[0]}, and outside them, such as "
            f"{loose}. Move those, or list the pictures in a {TABLE}."
        )
    return [listing[name] for name in found], names


def _from_table(
    table: File, listing: Listing, classes: Classes | None
) -> tuple[list[File], list[str]]:
    rows = label_tables.read(table)
    labels: dict[str, str] = {}
    for row in rows:
        if row.file not in listing:
            raise FormatError(
                f"Line {row.line} of {table} names {row.file!r}, which is not there. "
                f"Give each path from the folder that holds {TABLE}."
            )
        if labels.setdefault(row.file, row.label) != row.label:
            raise FormatError(
                f"Line {row.line} of {table} gives {row.file} a second label. Keep one."
            )
    # Taking one "n/a" or "-1" for a name would silently renumber every class.
    odd = [row for row in rows if not is_index(row.label)]
    if classes is None and 0 < len(odd) < len(rows):
        raise FormatError(
            f"Line {odd[0].line} of {table} has the label {odd[0].label!r}, where other lines have "
            "class indices. Correct it, or give classes= if the labels are names."
        )
    return [listing[row.file] for row in rows], [row.label for row in rows]
