"""Decoding, processing and encoding, overlapped. The process runs on the caller's thread."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import takewhile
from typing import Any

from cocolab.apps.frames import Frame, Process, Yuv, size_of
from cocolab.apps.media.destinations import Destination, Writer
from cocolab.apps.media.pictures import Size, checked_rgb
from cocolab.apps.media.planes import checked_yuv
from cocolab.apps.media.report import Report, Stopwatch
from cocolab.apps.media.shots import Shot, Source, Wanted
from cocolab.apps.media.sources import Shots, checked_size, open_source
from cocolab.apps.media.threads import Ahead, behind
from cocolab.errors import CocolabWarning, InputError
from cocolab.support.options import is_finite_number, whole_number
from cocolab.support.progress import track

_SOUND_LAG_SECONDS = 2  # how far behind its pictures a file may store sound


def stream(
    process: Process, frames: Any, *, size: Size | None = None, live: bool | None = None
) -> Generator[Any, None, None]:
    """A result for each frame, like that frame, while a thread reads the next few.

    `frames` may be any source of `convert`. A video's frames come as arrays of RGB.
    """
    wanted = Wanted(checked_size(size), stills=True, square=True)
    source = open_source(frames, wanted, live=live)
    with closing(read_ahead(source, source.shots)) as shots:
        for shot in shots:
            if isinstance(shot.frame, Yuv):
                yield checked_yuv(process(shot.frame))
            elif shot.frame is not None:
                yield shot.wrapping.as_it_came(checked_rgb(process(shot.frame)))
    give_remarks(source)


def convert(
    process: Process,
    source: Any,
    destination: Any,
    *,
    size: Size | None = None,
    frames: int | None = None,
    seconds: float | None = None,
    fps: float | None = None,
    quality: str = "fast",
    live: bool | None = None,
) -> Report:
    """Process a picture, folder, video, camera, address or some frames into a file or folder.

    The input is scaled to fit in `size`, a width and a height. `frames` and `seconds` stop early.
    `fps` times a source that has no clock. A `live` source drops the frames that would be late.
    """
    if seconds is not None and not (is_finite_number(seconds) and seconds > 0):
        raise InputError(f"seconds must be a number above 0, not {seconds!r}.")
    most_frames = math.inf if frames is None else whole_number("frames", frames, 1, sys.maxsize)
    most_seconds = math.inf if seconds is None else Fraction(str(float(seconds)))
    place = Destination(destination, source, quality)
    opened = open_source(source, place.wanted(checked_size(size)), fps=fps, live=live)
    with closing(place.writer(opened)) as writer:
        report = _Conversion(process, opened, writer).run(most_frames, most_seconds)
    give_remarks(opened)
    return report


def read_ahead(source: Source, shots: Shots) -> Ahead[Shot]:
    return Ahead(shots, Shot.overtaken_by if source.live else None)


def give_remarks(source: Source) -> None:
    while source.remarks:
        warnings.warn(source.remarks.pop(0), CocolabWarning, stacklevel=3)


class _Conversion:
    def __init__(self, process: Process, source: Source, writer: Writer) -> None:
        self._process, self._source, self._writer = process, source, writer
        # Waiting for a camera is not decoding.
        self._decoding = Stopwatch(time.thread_time if source.live else time.perf_counter)
        self._starting, self._processing, self._encoding = Stopwatch(), Stopwatch(), Stopwatch()
        self._decoded = self._frames = self._dropped = 0
        self._size = 0, 0

    def run(self, most_frames: float, most_seconds: Fraction | float) -> Report:
        source = self._source
        with closing(read_ahead(source, self._read())) as shots:
            with behind(self._write) as write:
                try:
                    cut = self._pump(shots, write, most_frames, most_seconds)
                except KeyboardInterrupt:
                    if not (source.endless or source.live) or not self._frames:
                        raise
                    cut = True
            if not self._frames:
                raise InputError(f"No frame came from {source.name}, so nothing was written.")
            with self._encoding.running(count=0):
                self._writer.finish(cut=cut)
            return self._report()

    def _pump(
        self,
        shots: Ahead[Shot],
        write: Callable[[Shot], None],
        frames: float,
        seconds: Fraction | float,
    ) -> bool:
        """Says whether a limit cut the source short."""
        source, start = self._source, None
        total = min(source.total or math.inf, frames, seconds * source.rate)
        expected = math.ceil(total) if total < math.inf else None
        for shot in track(shots, "Converting", total=expected):
            if shot.frame is None:
                write(shot)
                continue
            if source.live and not self._starting.count:
                self._processed(shot.frame)  # a recording starts once the compiling is over
                continue
            start = shot.time if start is None else start
            if shot.time - start < seconds:
                write(replace(shot, frame=self._processed(shot.frame)))
                self._dropped += shot.dropped if self._frames else 0
                self._frames += 1
            else:
                write(replace(shot, frame=None))
            if self._frames >= frames or shot.time - start >= seconds:
                self._pass_late_sound(shots, write, shot.time + _SOUND_LAG_SECONDS)
                return True
        return False

    def _pass_late_sound(
        self, shots: Ahead[Shot], write: Callable[[Shot], None], end: Fraction
    ) -> None:
        if self._source.sound and not self._source.live:
            for shot in takewhile(lambda shot: shot.time < end, shots):
                write(replace(shot, frame=None))

    def _processed(self, frame: Frame) -> Frame:
        with (self._processing if self._starting.count else self._starting).running():
            result = self._process(frame)
        result = checked_yuv(result) if isinstance(frame, Yuv) else checked_rgb(result)
        self._size = size_of(result)[::-1]
        return result

    def _read(self) -> Shots:
        with closing(self._source.shots) as shots:
            while True:
                with self._decoding.running():
                    shot = next(shots, None)
                if shot is None:
                    return
                self._decoded += shot.frame is not None
                yield shot

    def _write(self, shot: Shot) -> None:
        with self._encoding.running(count=shot.frame is not None):
            self._writer.write(shot)

    def _report(self) -> Report:
        stages = {"decode": self._decoding, "process": self._processing, "encode": self._encoding}
        now, started = time.perf_counter(), self._starting.spans[0][1]
        return Report(
            frames=self._frames,
            dropped=self._dropped,
            size=self._size,
            startup=self._starting.seconds,
            fps=self._processing.count / (now - started) or math.nan,
            decode=self._decoding.seconds / self._decoded,
            process=self._processing.mean,
            encode=self._encoding.mean,
            _spans={name: stopwatch.spans for name, stopwatch in stages.items()},
        )
