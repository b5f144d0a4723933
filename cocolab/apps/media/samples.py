"""A picture and a clip that need no download, from the photographs in scikit-image's wheel."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps
from skimage import data

from cocolab.apps.media.pictures import Size

_PHOTOGRAPHS = ("coffee", "rocket", "astronaut", "chelsea")
_FRAMES_EACH = 90
_ROOM_TO_PAN = 1.12


def sample_picture(application: str) -> Image.Image:
    """A photograph as that application would be given it: grey, small or as it is."""
    picture = Image.fromarray(data.coffee())
    if application == "colour":
        return picture.convert("L")
    if application == "super-resolution":
        return picture.resize((picture.width // 2, picture.height // 2), Image.Resampling.BICUBIC)
    return picture


def panning(size: Size) -> Iterator[np.ndarray]:
    """A slow pan over each photograph in turn."""
    width, height = size
    larger = math.ceil(width * _ROOM_TO_PAN), math.ceil(height * _ROOM_TO_PAN)
    for name in _PHOTOGRAPHS:
        photograph = Image.fromarray(getattr(data, name)())
        pixels = np.asarray(ImageOps.fit(photograph, larger, centering=(0.5, 0.3)))
        for share in np.linspace(0, 1, _FRAMES_EACH):
            left, top = round(share * (larger[0] - width)), round(share * (larger[1] - height))
            yield pixels[top : top + height, left : left + width]
