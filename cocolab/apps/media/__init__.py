"""Pictures and video, into an application and out of it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from cocolab.apps.frames import Frame, Process

__all__ = ["convert", "process_picture", "stream"]


def process_picture(process: Process, picture: Any) -> Any:
    if isinstance(picture, np.ndarray):
        return process(picture)
    image = picture if isinstance(picture, Image.Image) else Image.open(picture)
    return Image.fromarray(np.asarray(process(np.asarray(image.convert("RGB")))))


def stream(process: Process, frames: Iterable[Frame]) -> Iterator[Frame]:
    return (process(frame) for frame in frames)


def convert(process: Process, source: Any, destination: Any, **options: Any) -> Any:
    process_picture(process, source).save(destination)
