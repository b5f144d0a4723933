"""What the player shows: an input, its dense and its pruned result, and the pace of each."""

import io
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from cocolab.apps.frames import Frame, Process, Yuv, size_of
from cocolab.apps.media.pictures import Size
from cocolab.apps.media.pipeline import convert, issue_warnings, prefetch
from cocolab.apps.media.planes import Converter, checked_yuv, picture_of
from cocolab.apps.media.report import Report
from cocolab.apps.media.samples import panning
from cocolab.apps.media.sources import open_source
from cocolab.apps.media.threads import Prefetcher
from cocolab.apps.media.timed_frames import FrameRequest, TimedFrame

_CLIP_FRAMES = 30
_RECENT_TIMES = 15
_GAP = 6  # pixels between the panes


class Application(Protocol):
    @property
    def process(self) -> Process: ...
    def profile(self, frame: Frame) -> dict[str, float]: ...


class Feed:
    """Gives a source's frames, one at a time. Whatever can start again does so at its end."""

    def __init__(self, source: Any, size: Size) -> None:
        self.rate, self.live = 30.0, False
        self._given, self._size, self._converter = source, size, Converter()
        self._timed_frames: Prefetcher[TimedFrame] | None = None

    def next(self) -> Yuv | None:
        for _ in range(2):
            for timed in self._timed_frames or self._opened():
                if timed.frame is not None:
                    return self._converter.yuv(timed.frame, size_of(timed.frame)[::-1])
            issue_warnings(self._source)
            self.close()
        return None

    def release(self) -> None:
        """Let go of a camera."""
        if self.live:
            self.close()

    def close(self) -> None:
        if self._timed_frames is not None:
            self._timed_frames.close()
        self._timed_frames = None

    def _opened(self) -> Prefetcher[TimedFrame]:
        given = panning(self._size) if self._given is None else self._given
        self._source = source = open_source(given, FrameRequest(self._size, square=True))
        self.rate, self.live = float(source.rate), source.live
        self._timed_frames = prefetch(source, source.timed_frames)
        return self._timed_frames


class Comparison:
    """Runs the networks in turn, and never at once, so that each has all the cores."""

    def __init__(self, name: str, dense: Application, pruned: Application) -> None:
        self.name, self.apps = name, {"dense": dense, "pruned": pruned}
        self._times = {who: deque[float](maxlen=_RECENT_TIMES) for who in self.apps}
        self._compiled: set[tuple] = set()
        self._converter = Converter()

    def prepared(self, frame: Yuv) -> Yuv:
        """Removes from a frame what the application is to put back: its colour, or its size."""
        if self.name == "colour":
            return replace(frame, u=np.full_like(frame.u, 128), v=np.full_like(frame.v, 128))
        if self.name == "super-resolution":
            height, width = size_of(frame)
            return self._converter.yuv(frame, (width // 2, height // 2))
        return frame

    def run(self, who: str, frame: Yuv) -> Yuv:
        process, kind = self.apps[who].process, (who, frame.y.shape, frame.matrix, frame.full_range)
        if kind not in self._compiled:  # compiling is not timed
            process(frame)
            self._compiled.add(kind)
            self._times[who].clear()
        began = time.perf_counter()
        result = process(frame)
        self._times[who].append(time.perf_counter() - began)
        return checked_yuv(result)

    def fps(self, who: str) -> float | None:
        """Frames a second, from the median time of the latest frames."""
        return 1 / statistics.median(times) if (times := list(self._times[who])) else None

    def time_on_clip(self, frame: Yuv) -> tuple[Report, Mapping[str, float]]:
        """Times the pruned application from one video file to another, and then part by part."""
        pruned = self.apps["pruned"]
        with tempfile.TemporaryDirectory() as folder:
            clip, result = Path(folder, "clip.mp4"), Path(folder, "result.mp4")
            convert(lambda same: same, _drifting(frame), clip)
            return convert(pruned.process, clip, result), pruned.profile(frame)

    def side_by_side(self, frames: list[Yuv | None], *, zoom: int = 1) -> bytes:
        """Joins frames into one JPEG, so that the panes keep in step, at the last one's size."""
        assert frames[-1] is not None
        height, width = size_of(frames[-1])
        strip = Image.new(
            "RGB", (len(frames) * (width // zoom + _GAP) - _GAP, height // zoom), "grey"
        )
        left, top = (width - width // zoom) // 2, (height - height // zoom) // 2
        for place, frame in enumerate(frames):
            if frame is not None:
                rgb = self._converter.rgb(picture_of(frame), (width, height))
                middle = rgb[top : top + height // zoom, left : left + width // zoom]
                strip.paste(Image.fromarray(middle), (place * (width // zoom + _GAP), 0))
        content = io.BytesIO()
        strip.save(content, "JPEG", quality=85 if zoom == 1 else 95)
        return content.getvalue()


def _drifting(frame: Yuv) -> Iterator[Yuv]:
    """A clip with motion, made of one frame, so that timing takes none from the user's stream."""
    for step in range(_CLIP_FRAMES):
        y, u, v = (
            np.roll(frame.y, 2 * step, 1),
            np.roll(frame.u, step, 1),
            np.roll(frame.v, step, 1),
        )
        yield replace(frame, y=y, u=u, v=v)
