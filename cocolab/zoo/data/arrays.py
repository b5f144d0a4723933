"""Inputs that were saved with `numpy.savez`."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from cocolab.errors import FormatError, InputError
from cocolab.zoo.cards import ModelCard
from cocolab.zoo.data import pictures
from cocolab.zoo.data.samples import Samples, Transform, of_inputs
from cocolab.zoo.preprocessing import Preprocessing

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
        samples = of_inputs(path.name, inputs, labels, transform)
        return samples if transform else replace(samples, prepare=_preprocessed_for)
    samples = of_inputs(path.name, inputs, labels, None)
    if (white := _white_of(inputs)) is not None:
        return _preprocessed(samples, white, transform)
    if not _could_come_from(transform, inputs):
        raise FormatError(
            f"{path} holds values from {inputs.min():g} to {inputs.max():g} in shape "
            f"{inputs.shape}, which are neither pictures nor what this preprocessing gives. Save "
            "pictures from 0 to 1 or as bytes, or state no preprocessing for ready inputs."
        )
    return samples


def _preprocessed_for(samples: Samples, card: ModelCard) -> Samples:
    """The samples, with the network's preprocessing if they are pictures. Normalised values are
    taken to be ready for it."""
    if card.preprocessing is None:
        return samples
    inputs = np.asarray(samples.stored)
    if (white := _white_of(inputs)) is not None:
        return _preprocessed(samples, white, card.preprocessing)
    if inputs.min() >= 0 and not _could_come_from(card.preprocessing, inputs):
        raise FormatError(
            f"{samples.name} holds fractions from {inputs.min():g} to {inputs.max():g}, which the "
            f"preprocessing of {card.name} never gives. Save pictures from 0 to 1 or as bytes."
        )
    return samples


def _white_of(inputs: np.ndarray) -> int | None:
    """The white of values from 0 to 1, or of whole numbers from 0. Normalised ones have none."""
    if not inputs.min() >= 0:
        return None
    if inputs.dtype == np.uint8:
        return 255
    white = pictures.white_of(inputs)
    return white if white == 1 or np.array_equal(inputs, inputs.round()) else None


def _preprocessed(samples: Samples, white: int, preprocessing: Preprocessing) -> Samples:
    values = _channels_last(np.asarray(samples.stored), samples.name)
    pixels = values if values.dtype == np.uint8 else pictures.as_bytes(values, white)
    return replace(samples, stored=pixels, read=Image.fromarray, transform=preprocessing)


def _could_come_from(preprocessing: Preprocessing, inputs: np.ndarray) -> bool:
    black, white = (preprocessing(Image.new("L", (1, 1), shade)) for shade in (0, 255))
    low, high = float(black.min()) - 1e-2, float(white.max()) + 1e-2
    return inputs.shape[1:] == preprocessing.shape and low <= inputs.min() <= inputs.max() <= high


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


def _channels_last(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.ndim == 3:
        return pixels
    for axis in (3, 1) if pixels.ndim == 4 else ():
        if pixels.shape[axis] in (1, 3, 4):
            pixels = np.moveaxis(pixels, axis, 3)
            return pixels[..., 0] if pixels.shape[3] == 1 else pixels
    raise FormatError(
        f"{name} holds values of shape {pixels.shape}, which are not pictures. "
        "Save them as (count, height, width, channels)."
    )
