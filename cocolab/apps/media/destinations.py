"""Tells what kind of destination the caller gave, and writes those that hold pictures."""

import io
import os
import struct
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from cocolab.apps.frames import Frame, Yuv
from cocolab.apps.media.encoding import CONTAINERS, QUALITIES, VideoFile
from cocolab.apps.media.pictures import Size, flattened, in_srgb, letterboxed
from cocolab.apps.media.planes import Converter, picture_of
from cocolab.apps.media.timed_frames import FrameRequest, Source, TimedFrame
from cocolab.errors import FileError, InputError
from cocolab.support.files import require_writable, write_whole
from cocolab.support.options import refuse_unknown, suggest
from cocolab.zoo.data.pictures import SUFFIXES

MOST_ANIMATED_PIXELS = 2**27  # Pillow holds all of an animation in memory
_PICTURE_SUFFIXES = sorted(SUFFIXES - {".heic", ".heif"})
_WITH_PAGES = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")
_WITH_PROFILE = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF")
_LOSSY = {"fast": 90, "good": 95, "best": 100}


class Writer(Protocol):
    def write(self, timed: TimedFrame) -> None: ...
    def finish(self, *, cut: bool) -> None: ...
    def close(self) -> None:
        """Removes whatever is unfinished."""


class Destination:
    """A path to write to, which is checked before the source is opened."""

    def __init__(self, destination: Any, source: Any, quality: str) -> None:
        refuse_unknown([quality], QUALITIES, "quality")
        if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
            raise InputError(f"A destination is a file's or a folder's path, not {destination!r}.")
        self._path, self._quality = Path(destination), quality
        try:
            self._is_folder = self._check(os.fspath(destination).endswith(("/", os.sep)), source)
        except FileError:
            raise
        except OSError as error:
            raise FileError(f"Cannot write {destination}: {error.strerror}.") from error
        self._is_video = not self._is_folder and self._path.suffix.lower() in CONTAINERS

    def request(self, size: Size | None) -> FrameRequest:
        # H.264 states the shape of its pixels itself. PyAV gives no way to tell WebM.
        square = not self._is_video or self._path.suffix.lower() == ".webm"
        return FrameRequest(size, stills=not self._is_video, square=square)

    def writer(self, source: Source) -> Writer:
        if self._is_video:
            return VideoFile(self._path, source, self._quality)
        if self._is_folder:
            return _Folder(self._path, self._quality)
        return _PictureFile(self._path, source, self._quality)

    def _check(self, ends_in_slash: bool, source: Any) -> bool:
        path, suffixes = self._path, [*CONTAINERS, *_PICTURE_SUFFIXES]
        is_folder = ends_in_slash or path.is_dir() or not path.suffix
        if not is_folder and path.suffix.lower() not in suffixes:
            raise InputError(f"Cannot write {path.suffix} files. {suggest(path.suffix, suffixes)}")
        if path.exists() and not (path.is_dir() if is_folder else path.is_file()):
            raise FileError(
                f"Cannot write {path}: it is not a {'folder' if is_folder else 'file'}."
            )
        if isinstance(source, Image.Image):
            source = getattr(source, "filename", None)
        if isinstance(source, str | os.PathLike) and os.path.lexists(source):
            _refuse_to_overwrite(Path(source), path)
            if path.exists() and not is_folder and Path(source).is_dir():
                _refuse_to_overwrite(Path(source) / path.name, path)
        require_writable(path / "000001.png" if path.is_dir() else path)
        return is_folder


class _Folder:
    """Writes a file for each frame, whole or not at all. Stills keep their names."""

    def __init__(self, folder: Path, quality: str) -> None:
        self._folder, self._quality, self._count = folder, quality, 0

    def write(self, timed: TimedFrame) -> None:
        if timed.frame is None:
            return
        path = self._folder / (timed.file.name if timed.file else f"{self._count + 1:06}.png")
        if timed.file:
            _refuse_to_overwrite(timed.file, path)
        elif not self._count and path.exists():  # two videos' frames would pass for one's
            raise InputError(f"{self._folder} already holds frames. Empty it, or name another.")
        try:
            self._folder.mkdir(exist_ok=True)
        except OSError as error:
            raise FileError(f"Cannot make {self._folder}: {error.strerror}.") from error
        _save(path, [_image_of(timed.frame, timed)], self._quality)
        self._count += 1

    def finish(self, *, cut: bool) -> None:
        pass

    def close(self) -> None:
        pass


class _PictureFile:
    def __init__(self, path: Path, source: Source, quality: str) -> None:
        self._path, self._source, self._quality = path, source, quality
        self._images: list[Image.Image] = []
        self._times: list[Fraction] = []
        self._end, self._pixels = Fraction(0), 0

    def write(self, timed: TimedFrame) -> None:
        if timed.frame is None:
            return
        image, form = _image_of(timed.frame, timed), _format_of(self._path)
        if self._images and form not in _WITH_PAGES:
            raise InputError(
                f"{self._path} holds one picture, and {self._source.name} has more. "
                "Write a video or a folder, or ask for one frame."
            )
        if self._images and form != "TIFF":
            image = letterboxed(image, self._images[0].size)
        self._pixels += image.width * image.height
        if self._images and self._pixels > MOST_ANIMATED_PIXELS:
            raise InputError(
                f"An animation holds at most {MOST_ANIMATED_PIXELS:,} pixels, which is "
                f"{len(self._images):,} of these frames. Write a video, or a shorter piece."
            )
        self._images.append(image)
        self._times.append(timed.time)
        self._end = timed.time + timed.duration

    def finish(self, *, cut: bool) -> None:
        animation: dict[str, Any] = {}
        if len(self._images) > 1:
            is_gif, plays = _format_of(self._path) == "GIF", self._source.plays
            # Rounding the moments, and not the durations, keeps the clock from drifting.
            moments = [
                round(1000 * time, -1 if is_gif else 0) for time in (*self._times, self._end)
            ]
            animation["duration"] = [int(end - start) for start, end in pairwise(moments)]
            if not is_gif or plays != 1:
                animation["loop"] = plays - (is_gif and plays > 0)
            if is_gif and self._images[0].mode == "RGBA":
                animation["disposal"] = 2  # or each frame would show through the next
        _save(self._path, self._images, self._quality, **animation)

    def close(self) -> None:
        self._images.clear()


def _image_of(frame: Frame, timed: TimedFrame) -> Image.Image:
    return timed.extras.image(
        Converter().rgb(picture_of(frame)) if isinstance(frame, Yuv) else frame
    )


def _format_of(path: Path) -> str:
    if (form := Image.registered_extensions().get(path.suffix.lower())) is None:
        raise InputError(f"Pillow cannot write {path.suffix} files here. Choose .png or .jpg.")
    return form


def _save(path: Path, images: list[Image.Image], quality: str, **options: Any) -> None:
    form = _format_of(path)
    if form not in _WITH_PAGES:  # and these have no alpha either
        images = [flattened(i) if i.mode == "RGBA" else i for i in images]
    if form not in _WITH_PROFILE:
        images = [in_srgb(image) for image in images]
    elif profile := images[0].info.get("icc_profile"):
        options["icc_profile"] = profile
    if form in ("JPEG", "WEBP", "AVIF"):
        options["quality"] = _LOSSY[quality]
    if form == "PNG" and quality == "fast":
        options["compress_level"] = 3
    content = io.BytesIO()
    try:
        images[0].save(content, form, save_all=len(images) > 1, append_images=images[1:], **options)
    except (OSError, ValueError, struct.error) as error:  # such as a side too long for the format
        raise FileError(f"Cannot write {path}: {error}") from error
    write_whole(path, content.getvalue())


def _refuse_to_overwrite(source: Path, destination: Path) -> None:
    if source.exists() and destination.exists() and destination.samefile(source):
        raise InputError(f"{destination} is the source, and would be overwritten. Name another.")
