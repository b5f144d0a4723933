"""Picture files as people have them, brought to upright 8-bit RGB."""

import io
from pathlib import PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cocolab.errors import FormatError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# Pillow cannot decode the last three everywhere. They are listed so as to be refused by name,
# which is better than a dataset that is silently short.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif"),
}


def is_picture(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES


def decode(content: bytes, name: str) -> Image.Image:
    """The picture as a viewer would show it. Pillow refuses one of over 178 million pixels."""
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as picture:
            return to_rgb(ImageOps.exif_transpose(picture))
    except UnidentifiedImageError as error:
        raise FormatError(
            f"{name} is not a picture in one of {', '.join(FORMATS)}. Convert it or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FormatError(f"Cannot decode {name} ({error}). Replace it or remove it.") from error


def to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns a 16-bit picture white.
        white = 1.0 if picture.mode == "F" else 65535.0
        grey = np.clip(np.asarray(picture) / white, 0, 1)
        picture = Image.fromarray(np.rint(grey * 255).astype(np.uint8))
    if picture.has_transparency_data:
        # Transparent pixels hold arbitrary colours, so show white through them.
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")
