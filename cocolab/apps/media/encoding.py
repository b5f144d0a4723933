"""Writes timed frames to a video file."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from cocolab.apps.frames import Frame, Yuv
from cocolab.apps.media.decoding import ONE_THREAD_PIXELS
from cocolab.apps.media.pictures import flattened
from cocolab.apps.media.planes import (
    TAGS,
    Colour,
    Converter,
    colour_of,
    picture_of,
    range_tag,
    with_even_sides,
)
from cocolab.apps.media.sound import Sound
from cocolab.apps.media.timed_frames import UNSPECIFIED, DisplayInfo, Source, TimedFrame
from cocolab.errors import FileError
from cocolab.support.files import Replacement


class Container(NamedTuple):
    name: str
    video: str
    sound: str
    copied: tuple[str, ...]  # the kinds of sound that go in as they are


_IN_BROWSERS = ("aac", "mp3", "opus", "flac")
_FROM_CAMERAS = ("ac3", "eac3", "alac", "pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be")
_MP4 = Container("mp4", "libx264", "aac", _IN_BROWSERS)
CONTAINERS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Container("mov", "libx264", "aac", ("aac", "mp3", *_FROM_CAMERAS)),
    ".mkv": Container(
        "matroska", "libx264", "aac", (*_IN_BROWSERS, *_FROM_CAMERAS, "vorbis", "mp2", "dts")
    ),
    ".webm": Container("webm", "libvpx-vp9", "libopus", ("opus", "vorbis")),
}
QUALITIES = {
    "fast": {
        "libx264": {"preset": "superfast", "crf": "22"},
        "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "30"},
    },
    "good": {
        "libx264": {"preset": "medium", "crf": "18"},
        "libvpx-vp9": {"deadline": "good", "cpu-used": "4", "crf": "24"},
    },
    "best": {
        "libx264": {"preset": "slow", "crf": "12"},
        "libvpx-vp9": {"deadline": "good", "cpu-used": "2", "crf": "12"},
    },
}


class VideoFile:
    """Writes a video, under a temporary name until it is whole."""

    def __init__(self, path: Path, source: Source, quality: str) -> None:
        self._path, self._source = path, source
        self._file = Replacement(path)
        kind = CONTAINERS[path.suffix.lower()]
        # With its index first, a browser can play a file while it loads.
        layout = {"movflags": "+faststart"} if kind.name in ("mp4", "mov") else {}
        with self._writing(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self._file.discard)
            self._output = av.open(
                f"file:{self._file.temporary}", "w", kind.name, container_options=layout
            )
            video = self._output.add_stream(
                kind.video, source.rate, QUALITIES[quality][kind.video], time_base=source.tick
            )
            assert isinstance(video, av.VideoStream)
            self._video = video
            self._sound = Sound(self._output, source.sound, kind.copied, kind.sound)
            on_failure.pop_all()
        self._converter = Converter()
        self._colour: Colour | None = None
        self._start = self._end = source.start
        self._last_stamp = -1

    def write(self, timed: TimedFrame) -> None:
        with self._writing():
            if timed.frame is not None:
                self._encode(picture_of(_as_shown(timed.frame, timed)), timed)
            self._sound.add(timed.sound)
            if self._colour is not None:  # the header, which comes first, needs the picture's size
                self._sound.write(self._start, self._end)

    def finish(self, *, cut: bool) -> None:
        """Completes the file. If the source was `cut`, the sound ends with the last frame."""
        with self._writing():
            self._output.mux(self._video.encode(None))
            self._sound.finish(self._start, self._end if cut else math.inf)
            self._output.close()
        self._file.commit()

    def close(self) -> None:
        with contextlib.suppress(av.FFmpegError):
            self._output.close()
        self._file.discard()

    def _encode(self, picture: av.VideoFrame, timed: TimedFrame) -> None:
        if self._colour is None:
            self._colour = colour_of(picture)
            self._describe(picture, self._colour, timed.display)
            self._start = timed.time if self._source.live else min(self._start, timed.time)
        video, tick = self._video, self._source.tick
        size = video.codec_context.width, video.codec_context.height
        picture = self._converter.planar(picture, size, self._colour)
        self._last_stamp = max(round((timed.time - self._start) / tick), self._last_stamp + 1)
        picture.pts, picture.time_base = self._last_stamp, tick
        picture.duration = max(1, round(timed.duration / tick))
        self._end = timed.time + timed.duration
        self._output.mux(video.encode(picture))

    def _describe(self, first: av.VideoFrame, colour: Colour, display: DisplayInfo) -> None:
        """Sets the stream's size and colour tags from the first picture.

        The matrix is always stated, because a player's guess would change with the size.
        """
        codec = self._video.codec_context
        codec.width, codec.height = first.width, first.height
        codec.colorspace, codec.color_range = TAGS[colour[0]], range_tag(colour[1])
        codec.color_primaries = display.primaries or UNSPECIFIED
        codec.color_trc = display.transfer or UNSPECIFIED
        codec.sample_aspect_ratio = display.aspect
        codec.thread_type = "FRAME"
        codec.thread_count = 1 if first.width * first.height <= ONE_THREAD_PIXELS else 0

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise FileError(f"Cannot write {self._path}: {error.strerror}.") from error


def _as_shown(frame: Frame, timed: TimedFrame) -> Frame:
    """Makes a frame opaque, with no more padding than makes the sides even, as 4:2:0 needs."""
    if isinstance(frame, Yuv):
        rows, columns = (
            (round(n * share) + 1) // 2 for n, share in zip(frame.y.shape, timed.shown, strict=True)
        )
        u, v = frame.u[:rows, :columns], frame.v[:rows, :columns]
        return replace(frame, y=frame.y[: 2 * rows, : 2 * columns], u=u, v=v)
    if timed.extras.alpha is not None or timed.extras.profile:
        frame = np.asarray(flattened(timed.extras.image(frame)))
    return with_even_sides(frame)
