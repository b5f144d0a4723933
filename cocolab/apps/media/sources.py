"""Tells what kind of source the caller gave, and opens it."""

import os
import re
import time
from collections.abc import Generator, Iterable, Sized
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cocolab.apps.frames import Yuv, size_of
from cocolab.apps.media import decoding
from cocolab.apps.media.pictures import (
    MOST_PIXELS,
    Size,
    fitted,
    flattened,
    letterboxed,
    only_page,
    page_count,
    pages,
    split_picture,
)
from cocolab.apps.media.planes import Converter, checked_yuv
from cocolab.apps.media.timed_frames import FrameRequest, Source, TimedFrame
from cocolab.errors import FileError, InputError
from cocolab.support.options import is_finite_number, whole_number
from cocolab.zoo.data.pictures import is_picture

TimedFrames = Generator[TimedFrame, None, None]

_MILLISECOND = Fraction(1, 1000)


def open_source(
    source: Any, request: FrameRequest, *, fps: float | None = None, live: bool | None = None
) -> Source:
    if fps is not None and not (is_finite_number(fps) and 0.01 <= fps <= 1000):
        raise InputError(f"fps must be from 0.01 to 1000, not {fps!r}.")
    rate = Fraction(float(fps or 30)).limit_denominator(1001)
    opened = _open_pictures(source, request, rate, bool(live))
    if opened is None:
        if fps is not None:
            raise InputError("fps is for pictures and frames. A video keeps its own timing.")
        opened = _open_video(source, request)
    if live is not None:
        opened.live = live
    return opened


def checked_size(size: Any) -> Size | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError(f"size is (width, height), such as (640, 360), not {size!r}.")
    width, height = (
        whole_number("A side of size", side, 1, int(MOST_PIXELS**0.5)) for side in size
    )
    return width, height


def _open_pictures(source: Any, request: FrameRequest, rate: Fraction, live: bool) -> Source | None:
    if isinstance(source, int):
        return None
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source):
            raise InputError("The source's name is empty.")
        if not os.path.lexists(source):
            return None
        if (path := Path(source)).is_dir():
            return _folder(path, request, rate)
        return _picture_file(path, request, rate) if is_picture(path.name) else None
    is_array = isinstance(source, np.ndarray)
    if isinstance(source, Image.Image | Yuv) or (is_array and source.ndim < 4):
        source = [source]
    if not isinstance(source, Iterable):
        raise InputError(
            f"A source is a path, an address, a camera's number or some frames, not {type(source)}."
        )
    total = len(source) if isinstance(source, Sized) else None
    timed_frames, tick = (
        _frames(source, request.size, rate, live),
        _MILLISECOND if live else 1 / rate,
    )
    return Source(timed_frames, "the source", rate, tick, total, endless=total is None)


def _open_video(source: int | str | os.PathLike, request: FrameRequest) -> Source:
    if isinstance(source, int):
        return decoding.open_camera(whole_number("A camera", source, 0, 999), request)
    name = os.fspath(source)
    if re.match(r"[A-Za-z][A-Za-z0-9+]+://", name):
        return decoding.open_address(name, request)
    if name.startswith(("/dev/video", "/dev/v4l/")):
        return decoding.open_camera(name, request)
    if os.path.lexists(name):
        return decoding.open_file(Path(name), request)
    if name.isdecimal():
        return _open_video(int(name), request)
    if name.startswith("video="):
        return decoding.open_camera(name, request)
    raise FileError(f"There is no file or folder {name}.")


def _frames(frames: Iterable[Any], size: Size | None, rate: Fraction, live: bool) -> TimedFrames:
    """Times and copies each frame before it asks for the next, as a source may reuse one buffer."""
    converter = Converter()
    for number, frame in enumerate(frames):
        timed = TimedFrame(None, Fraction(time.monotonic()) if live else number / rate, 1 / rate)
        if isinstance(frame, Yuv):
            shape = size_of(checked_yuv(frame))[::-1]
            yield replace(timed, frame=converter.yuv(frame, fitted(shape, size or shape)))
        else:
            rgb, extras = split_picture(frame, size)
            yield replace(timed, frame=rgb, extras=extras)


def _folder(folder: Path, request: FrameRequest, rate: Fraction) -> Source:
    try:
        files = [file for file in folder.iterdir() if is_picture(file.name) and not file.is_dir()]
    except OSError as error:
        raise FileError(f"Cannot read {folder}: {error.strerror}.") from error
    files = sorted((file for file in files if file.name[0] != "."), key=_with_numbers_in_order)
    if not files:
        raise InputError(f"{folder} holds no pictures. Its subfolders are not searched.")
    images = ((only_page(file), 1 / rate, file) for file in files)
    return Source(_images(images, request), str(folder), rate, 1 / rate, len(files))


def _with_numbers_in_order(file: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name.lower()), file.name


def _picture_file(path: Path, request: FrameRequest, rate: Fraction) -> Source:
    def duration(image: Image.Image) -> Fraction:
        if (stated := image.info.get("duration")) is None:
            return 1 / rate
        return (round(stated) if stated > 10 else 100) * _MILLISECOND  # as browsers play it

    rest = pages(path)
    first = next(rest)
    count = page_count(first)
    images = (
        (image, duration(image), path if count == 1 else None) for image in chain([first], rest)
    )
    tick = _MILLISECOND if "duration" in first.info else 1 / rate
    source = Source(_images(images, request), str(path), 1 / duration(first), tick, count)
    # A GIF counts the repeats, and the other formats count the plays.
    loop = first.info.get("loop")
    source.plays = 1 if loop is None else loop + (first.format == "GIF" and loop > 0)
    return source


def _images(
    images: Iterable[tuple[Image.Image, Fraction, Path | None]], request: FrameRequest
) -> TimedFrames:
    moment, first_size = Fraction(0), None
    for image, duration, file in images:
        rgb, extras = split_picture(image, request.size)
        if not request.stills:
            flat = flattened(extras.image(rgb))
            first_size = first_size or flat.size
            rgb, extras = split_picture(letterboxed(flat, first_size))
        yield TimedFrame(rgb, moment, duration, extras=extras, file=file)
        moment += duration
