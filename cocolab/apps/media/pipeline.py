"""Decodes, processes and encodes at once, on three threads. The caller's runs the process."""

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
from cocolab.apps.media.report import Report, StageTimer
from cocolab.apps.media.sources import TimedFrames, checked_size, open_source
from cocolab.apps.media.threads import Prefetcher, background_writer
from cocolab.apps.media.timed_frames import FrameRequest, Source, TimedFrame
from cocolab.errors import CocolabWarning, InputError
from cocolab.support.options import is_finite_number, whole_number
from cocolab.support.progress import track

_SOUND_LAG_SECONDS = 2  # how far behind its pictures a file may store sound


def stream(
    process: Process, frames: Any, *, size: Size | None = None, live: bool | None = None
) -> Generator[Any, None, None]:
    """Yields a result for each frame, like that frame, while a thread reads the next few.

    `frames` may be any source of `convert`. A video's frames come as arrays of RGB.
    """
    request = FrameRequest(checked_size(size), stills=True, square=True)
    source = open_source(frames, request, live=live)
    with closing(prefetch(source, source.timed_frames)) as timed_frames:
        for timed in timed_frames:
            if isinstance(timed.frame, Yuv):
                yield checked_yuv(process(timed.frame))
            elif timed.frame is not None:
                yield timed.extras.as_it_came(checked_rgb(process(timed.frame)))
    issue_warnings(source)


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
    target = Destination(destination, source, quality)
    opened = open_source(source, target.request(checked_size(size)), fps=fps, live=live)
    with closing(target.writer(opened)) as writer:
        report = _Conversion(process, opened, writer).run(most_frames, most_seconds)
    issue_warnings(opened)
    return report


def prefetch(source: Source, timed_frames: TimedFrames) -> Prefetcher[TimedFrame]:
    return Prefetcher(timed_frames, TimedFrame.replaced_by if source.live else None)


def issue_warnings(source: Source) -> None:
    while source.warnings:
        warnings.warn(source.warnings.pop(0), CocolabWarning, stacklevel=3)


class _Conversion:
    def __init__(self, process: Process, source: Source, writer: Writer) -> None:
        self._process, self._source, self._writer = process, source, writer
        # Waiting for a camera is not decoding.
        self._decoding = StageTimer(time.thread_time if source.live else time.perf_counter)
        self._starting, self._processing, self._encoding = StageTimer(), StageTimer(), StageTimer()
        self._decoded = self._frames = self._dropped = 0
        self._size = 0, 0

    def run(self, most_frames: float, most_seconds: Fraction | float) -> Report:
        source = self._source
        with closing(prefetch(source, self._read())) as timed_frames:
            with background_writer(self._write) as write:
                try:
                    cut = self._process_frames(timed_frames, write, most_frames, most_seconds)
                except KeyboardInterrupt:
                    if not (source.endless or source.live) or not self._frames:
                        raise
                    cut = True
            if not self._frames:
                raise InputError(f"No frame came from {source.name}, so nothing was written.")
            with self._encoding.running(count=0):
                self._writer.finish(cut=cut)
            return self._report()

    def _process_frames(
        self,
        timed_frames: Prefetcher[TimedFrame],
        write: Callable[[TimedFrame], None],
        frames: float,
        seconds: Fraction | float,
    ) -> bool:
        """Processes and writes the frames, and says whether a limit cut the source short."""
        source, start = self._source, None
        total = min(source.total or math.inf, frames, seconds * source.rate)
        expected = math.ceil(total) if total < math.inf else None
        for timed in track(timed_frames, "Converting", total=expected):
            if timed.frame is None:
                write(timed)
                continue
            if source.live and not self._starting.count:
                self._processed(timed.frame)  # a recording starts once the compiling is over
                continue
            start = timed.time if start is None else start
            if timed.time - start < seconds:
                write(replace(timed, frame=self._processed(timed.frame)))
                self._dropped += timed.dropped if self._frames else 0
                self._frames += 1
            else:
                write(replace(timed, frame=None))
            if self._frames >= frames or timed.time - start >= seconds:
                self._pass_late_sound(timed_frames, write, timed.time + _SOUND_LAG_SECONDS)
                return True
        return False

    def _pass_late_sound(
        self,
        timed_frames: Prefetcher[TimedFrame],
        write: Callable[[TimedFrame], None],
        end: Fraction,
    ) -> None:
        if self._source.sound and not self._source.live:
            for timed in takewhile(lambda timed: timed.time < end, timed_frames):
                write(replace(timed, frame=None))

    def _processed(self, frame: Frame) -> Frame:
        with (self._processing if self._starting.count else self._starting).running():
            result = self._process(frame)
        result = checked_yuv(result) if isinstance(frame, Yuv) else checked_rgb(result)
        self._size = size_of(result)[::-1]
        return result

    def _read(self) -> TimedFrames:
        with closing(self._source.timed_frames) as timed_frames:
            while True:
                with self._decoding.running():
                    timed = next(timed_frames, None)
                if timed is None:
                    return
                self._decoded += timed.frame is not None
                yield timed

    def _write(self, timed: TimedFrame) -> None:
        with self._encoding.running(count=timed.frame is not None):
            self._writer.write(timed)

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
            _spans={name: timer.spans for name, timer in stages.items()},
        )
