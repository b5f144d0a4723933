"""Inputs that were saved with `numpy.savez`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from cocolab.errors import FormatError, InputError
from cocolab.zoo.preprocessing import Preprocessing
from cocolab.zoo.samples import Samples, Transform, from_inputs, from_pixels

MOST_BYTES = 2**33


def load(path: Path, transform: Transform | None) -> Samples:
    """The file's only array, or its `inputs` with their `labels`."""
    arrays = _read(path)
    if len(arrays) != 1 and set(arrays) != {"inputs", "labels"}:
        raise FormatError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. "
            "Save one array of inputs, or two that are named inputs and labels."
        )
    inputs = arrays.get("inputs", next(iter(arrays.values())))
    labels = None
    if len(arrays) == 2:
        if len(arrays["labels"]) != len(inputs):
            raise FormatError(f"{path} must have one label for each of its {len(inputs)} inputs.")
        labels = arrays["labels"].tolist() if arrays["labels"].ndim == 1 else list(arrays["labels"])
    if not isinstance(transform, Preprocessing):
        return from_inputs(path.name, inputs, labels, transform)
    # Bytes are pictures that still need their preprocessing. Other numbers have had it.
    if inputs.dtype == np.uint8:
        return from_pixels(path.name, _as_pictures(inputs, path), labels, transform)
    return from_inputs(path.name, inputs, labels, None)


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            too_large = sum(member.file_size for member in archive.infolist()) > MOST_BYTES
        with np.load(path, allow_pickle=False) as stored:
            arrays = {} if too_large else {name: np.asarray(stored[name]) for name in stored}
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(
            f"{path} is damaged, or holds objects. Save arrays of numbers with numpy.savez."
        ) from error
    if too_large:
        raise InputError(f"{path} unpacks to over {MOST_BYTES >> 30} GiB. Save a part of it.")
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
            raise FormatError(f"{name} in {path} must be numbers, with samples on the first axis.")
    return {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in arrays.items()}


def _as_pictures(pixels: np.ndarray, path: Path) -> np.ndarray:
    if pixels.ndim == 3:
        return pixels
    for axis in (3, 1) if pixels.ndim == 4 else ():
        if pixels.shape[axis] in (1, 3, 4):
            pixels = np.moveaxis(pixels, axis, 3)
            return pixels[..., 0] if pixels.shape[3] == 1 else pixels
    raise FormatError(
        f"{path} holds bytes of shape {pixels.shape}, which are not pictures. "
        "Save them as (count, height, width, channels)."
    )
