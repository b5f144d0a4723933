"""Picture files as people have them, brought to upright 8-bit RGB."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cocolab.errors import FormatError, InputError
from cocolab.zoo.data.listings import File

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# Pillow cannot decode the last three everywhere. They are listed so as to be refused by name,
# which is better than a dataset that is silently short.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif"),
}
# Floats run to 1 or to 255, and 12 bits are kept in 16. Only the values show which.
WHITES = (1, 255, 4095, 65535)
OVERSHOOT = 0.1  # of white: resampling takes floats a little past it, and below zero
PICTURES_TO_FIND_WHITE = 64


class Reader:
    """Decodes a dataset's pictures, with one white for all, so that a dark one stays dark."""

    def __init__(self, files: Sequence[File]) -> None:
        self._some = files[:: -(-len(files) // PICTURES_TO_FIND_WHITE)]

    def __call__(self, file: File) -> Image.Image:
        return decode(file.read(), str(file), lambda: self._brightest)

    @cached_property
    def _brightest(self) -> float:
        def of(file: File) -> float:
            with _opened(file.read(), str(file)) as picture:
                return float(np.asarray(picture).max()) if _is_deep(picture) else 0

        return max(map(of, self._some))


def is_picture(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES


def decode(content: bytes, name: str, brightest: Callable[[], float] = float) -> Image.Image:
    """The picture as a viewer would show it. `brightest` gives the top value among its like."""
    with _opened(content, name) as picture:
        return to_rgb(ImageOps.exif_transpose(picture), brightest() if _is_deep(picture) else 0)


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    """Opens a picture, with Pillow's errors as cocolab's. It refuses over 178 million pixels."""
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as picture:
            yield picture
    except FormatError:
        raise
    except UnidentifiedImageError as error:
        raise FormatError(
            f"{name} is not a picture in one of {', '.join(FORMATS)}. Convert it or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FormatError(f"Cannot decode {name} ({error}). Replace it or remove it.") from error


def white_of(values: np.ndarray, brightest: float = 0) -> int | None:
    """The least usual white that holds these values. None if they cannot be a picture's."""
    spare = OVERSHOOT if values.dtype.kind == "f" else 0
    low, high = float(values.min()), max(float(values.max()), brightest)
    white = next((white for white in WHITES if high <= white * (1 + spare)), None)
    return white if white and low >= -white * spare else None


def as_bytes(values: np.ndarray, white: int) -> np.ndarray:
    return np.rint(np.clip(values / np.float32(white), 0, 1) * 255).astype(np.uint8)


def _is_deep(picture: Image.Image) -> bool:
    """Whether it has over 8 bits a pixel. Pillow's own conversion clips those at 255."""
    return picture.mode.startswith(("I", "F"))


def to_rgb(picture: Image.Image, brightest: float = 0) -> Image.Image:
    if _is_deep(picture):
        values = np.asarray(picture)
        if (white := white_of(values, brightest)) is None:
            raise InputError(
                f"values from {values.min():g} to {values.max():g} are not grey levels"
            )
        picture = Image.fromarray(as_bytes(values, white))
    if picture.has_transparency_data:
        # Transparent pixels hold arbitrary colours, so show white through them.
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")
