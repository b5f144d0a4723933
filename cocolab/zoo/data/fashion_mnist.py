"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and the sample of it inside the package."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from cocolab.errors import FileError, FormatError
from cocolab.zoo.data import downloads
from cocolab.zoo.data.samples import Samples, Transform, of_pictures
from cocolab.zoo.preprocessing import BY_NAME

ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# For each split: the file of pictures, the file of labels, and their official checksums.
FILES = {
    "train": {
        "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    },
    "test": {
        "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
    },
}
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
SAMPLE = Path(__file__).parents[1] / "bundled" / "fashion-mnist-sample.npz"
MOST_BYTES = 2**28  # The largest official file unpacks to 47 MB.

PREPROCESSING = BY_NAME["fashion-mnist"]
CLASSES = (
    *("T-shirt/top", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)


def load(split: str, transform: Transform | None) -> Samples:
    try:
        files = locate(split)
    except FileError as error:
        raise type(error)(
            f"{error} The dataset fashion-mnist-sample, 2,000 pictures a split, needs no download."
        ) from error
    return _samples("fashion-mnist", *read(*files), transform)


def load_sample(split: str, transform: Transform | None) -> Samples:
    with np.load(SAMPLE) as arrays:
        pixels, labels = arrays[f"{split}_pixels"], arrays[f"{split}_labels"]
    return _samples("fashion-mnist-sample", pixels, labels, transform)


def _samples(
    name: str, pixels: np.ndarray, labels: np.ndarray, transform: Transform | None
) -> Samples:
    return of_pictures(name, pixels, Image.fromarray, transform, labels.tolist(), own=PREPROCESSING)


def locate(split: str) -> list[Path]:
    """The split's two files, downloaded if they are nowhere on this machine."""
    # Copies are not held to the checksums, because Debian compresses the same bytes anew.
    for folder in downloads.places("fashion-mnist", DEBIAN):
        files = [folder / name for name in FILES[split]]
        if all(file.is_file() for file in files):
            return files
    return [
        downloads.download("fashion-mnist", f"{ADDRESS}/{name}", checksum)
        for name, checksum in FILES[split].items()
    ]


def read(pictures_file: Path, labels_file: Path) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = _read_idx(pictures_file, axes=3), _read_idx(labels_file, axes=1)
    if len(pixels) != len(labels):
        raise FormatError(
            f"{pictures_file} has {len(pixels)} pictures, but {labels_file} has {len(labels)} "
            "labels. Replace both."
        )
    return pixels, labels


def _read_idx(path: Path, axes: int) -> np.ndarray:
    """An IDX file: a code for the type and the number of axes, each axis's length, the values."""
    header = struct.Struct(f">{1 + axes}I")
    try:
        with gzip.open(path) as file:
            code, *shape = header.unpack(file.read(header.size))
            if code != 0x800 + axes or math.prod(shape) > MOST_BYTES:
                raise ValueError("its header is wrong")
            # Reading one byte too many reaches the end, where gzip checks its checksum.
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise FormatError(f"Cannot read {path} ({error}). Delete it or replace it.") from error
