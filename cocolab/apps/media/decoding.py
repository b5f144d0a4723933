"""Decodes video files, cameras and stream addresses into timed frames."""

import re
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer

from cocolab.apps.frames import Yuv
from cocolab.apps.media.pictures import MOST_PIXELS, PictureExtras, Size, check_size, fitted
from cocolab.apps.media.planes import Converter, colour_of, evened, planes_of, tag
from cocolab.apps.media.timed_frames import DisplayInfo, FrameRequest, Source, TimedFrame
from cocolab.errors import FileError, FormatError, InputError

ONE_THREAD_PIXELS = 1280 * 720  # up to here a codec's threads would only disturb the network's
_TIMEOUT_SECONDS = 10.0  # after which an address is given up
_LIVE_SCHEMES = ("rtsp", "rtmp", "rtp", "udp", "srt")
_MOST_PACKETS = 256  # of sound that wait for a frame
_NO_TIMESTAMPS = cast(int, av.format.Flags.no_timestamps.value)
_MICROSECOND = Fraction(1, av.time_base)
# PyAV 18, the last for Python 3.11, must be told to accept tags that are not UTF-8. Later ones do.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}


def open_file(path: Path, request: FrameRequest) -> Source:
    # The prefix keeps a name with a colon from being taken for an address.
    return _VideoReader(_opened(f"file:{path.absolute()}", str(path)), str(path), request).source


def open_address(address: str, request: FrameRequest) -> Source:
    name = re.sub(r"(?<=://)[^/]*@|\?.*", "", address)  # messages show no password
    container = _opened(address, name, timeout=_TIMEOUT_SECONDS)
    source = _VideoReader(container, name, request).source
    source.live = address.lower().startswith(_LIVE_SCHEMES) or container.format.name == "mpjpeg"
    source.endless = True
    return source


def open_camera(camera: int | str, request: FrameRequest, system: str = sys.platform) -> Source:
    name, options = f"camera {camera}", {}
    if system == "darwin":
        # Its default of 29.97 frames a second is one that most cameras refuse.
        driver, device, options = "avfoundation", f"{camera}:none", {"framerate": "30"}
    elif system != "win32":
        driver, device = "v4l2", f"/dev/video{camera}" if isinstance(camera, int) else camera
    elif isinstance(camera, str):
        driver, device = "dshow", camera
    else:
        raise InputError('On Windows a camera goes by name, as in "video=Integrated Camera".')
    source = _VideoReader(
        _opened(device, name, format=driver, options=options), name, request
    ).source
    source.live = source.endless = True
    return source


def _opened(target: str, name: str, **how: Any) -> InputContainer:
    try:
        return av.open(target, "r", **_LENIENT_TAGS, **how)
    except (av.InvalidDataError, av.EOFError) as error:
        raise FormatError(f"{name} is not a video, or is damaged or cut short.") from error
    except av.ExitError:
        raise FileError(f"Cannot open {name}: no answer in {_TIMEOUT_SECONDS:g} s.") from None
    except (av.FFmpegError, ValueError) as error:  # the cause would show the whole address
        raise FileError(f"Cannot open {name}: {getattr(error, 'strerror', error)}.") from None


class _VideoReader:
    def __init__(self, container: InputContainer, name: str, request: FrameRequest) -> None:
        cover = av.stream.Disposition.attached_pic
        videos = [
            s for s in container.streams.video if s.codec_context and not s.disposition & cover
        ]
        if not videos:
            container.close()
            raise FormatError(f"{name} holds no video that can be decoded.")
        self._container, self._request = container, request
        best = container.streams.best("video")
        self._video = video = next((s for s in videos if s is best), videos[0])
        codec = video.codec_context
        codec.thread_type = "AUTO"
        codec.thread_count = 1 if codec.width * codec.height <= ONE_THREAD_PIXELS else 0
        codec.options["max_pixels"] = str(2 * MOST_PIXELS)
        self._sound: list[av.Packet] = []
        self._reached = self._shift = Fraction(0)
        self._damaged, self._unit = 0, video.time_base or _MICROSECOND

        is_raw = container.format.flags & _NO_TIMESTAMPS
        stated_rate = codec.framerate if is_raw else video.average_rate
        self.source = Source(
            self._timed_frames(),
            name,
            rate=stated_rate or video.guessed_rate or Fraction(30),
            tick=self._unit,
            total=video.frames or None,
            start=(container.start_time or 0) * _MICROSECOND,
            sound=[
                s for s in container.streams.audio if s.codec_context and s.codec_context.channels
            ],
        )
        if container.format.name == "mpjpeg":  # which has no clock, and claims 25 frames a second
            self.source.tick = Fraction(1, 1000)
        if not request.stills and len(self.source.sound) < len(container.streams.audio):
            self.source.warnings.append(f"A sound track of {name} is in an unknown form: left out.")
        if not request.stills and container.streams.subtitles:
            self.source.warnings.append(f"The subtitles of {name} are left out.")

    def _timed_frames(self) -> Generator[TimedFrame, None, None]:
        normaliser, moment, step = None, None, 1 / self.source.rate
        with self._container:
            for picture in self._pictures():
                if picture is None:
                    yield TimedFrame(None, moment or self.source.start, step, self._taken_sound())
                    continue
                normaliser = normaliser or _Normaliser(picture, self._video, self._request)
                moment = self._time_of(picture, moment)
                duration = (picture.duration or 0) * self._unit or step
                yield replace(
                    normaliser.timed(picture, moment, duration), sound=self._taken_sound()
                )
            if normaliser is None:
                raise FormatError(f"No frame of {self.source.name} could be decoded.")
            self._note_damage()

    def _pictures(self) -> Iterator[av.VideoFrame | None]:
        """Yields the decoded pictures, and None where sound must go on without one."""
        tracks = {stream.index for stream in self.source.sound}
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                if packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    self._reached = max(self._reached, end)
                if packet.stream_index == self._video.index:
                    yield from self._decoded(packet)
                elif packet.stream_index in tracks:
                    self._sound.append(packet)
                if len(self._sound) >= _MOST_PACKETS:
                    yield None
        except av.FFmpegError as error:
            self.source.warnings.append(f"{self.source.name} broke off: {error.strerror}.")
        yield from self._decoded(None)
        if self._sound:
            yield None

    def _decoded(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            pictures = self._video.decode(packet)
        except av.FFmpegError:
            self._damaged += 1
            return []
        self._damaged += sum(picture.is_corrupt for picture in pictures)
        return pictures

    def _taken_sound(self) -> tuple[av.Packet, ...]:
        sound, self._sound = tuple(self._sound), []
        return sound

    def _time_of(self, picture: av.VideoFrame, last: Fraction | None) -> Fraction:
        """Gives a picture its time, always later than the last, whatever the stream says."""
        form, step = self._container.format.name, 1 / self.source.rate
        if form == "mpjpeg" and self.source.live:
            return Fraction(time.monotonic())
        stamp = picture.dts if form == "avi" else picture.pts  # AVI stores no order of showing
        if stamp is None:
            return self.source.start if last is None else last + step
        if form == "avi" and last is None:  # the decoder's delay is no part of the video
            self._shift = ((self._video.start_time or 0) - stamp) * self._unit
        moment = stamp * self._unit + self._shift
        if last is not None and moment < last - step:  # as where two recordings were joined
            self._shift += last + step - moment
            return last + step
        return moment if last is None else max(moment, last + self.source.tick)

    def _note_damage(self) -> None:
        name, warnings = self.source.name, self.source.warnings
        stated = (self._container.duration or 0) * _MICROSECOND + min(
            self.source.start, Fraction(0)
        )
        if 0 < self._reached < stated - max(Fraction(1, 4), 2 / self.source.rate):
            ends = f"it ends at {float(self._reached):.1f} s of {float(stated):.1f} s"
            warnings.append(f"{name} is cut short: {ends}.")
        elif self._damaged:
            warnings.append(f"{name} is damaged or cut short in {self._damaged:,} of its frames.")


class _Normaliser:
    """Turns pictures upright and brings them to the wanted form, as the first one decides."""

    def __init__(self, first: av.VideoFrame, video: av.VideoStream, request: FrameRequest) -> None:
        check_size((first.width, first.height), "The video")
        self._converter, self._stills = Converter(), request.stills
        self._colour = colour_of(first)
        # A display matrix takes the point (x, y) to (ax + cy, bx + dy).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        self._swap = bool(abs(b) > abs(a))
        self._steps = [-1 if entry < 0 else 1 for entry in ((b, c) if self._swap else (d, a))]

        self._size: Size = first.width, first.height  # before turning
        aspect = video.sample_aspect_ratio or Fraction(1)
        if request.size or (request.square and aspect != 1):
            shape = max(1, round(first.width * aspect)), first.height
            box = shape if not request.size else request.size[::-1] if self._swap else request.size
            self._size, aspect = fitted(shape, box), Fraction(1)
        upright_aspect = 1 / aspect if self._swap else aspect
        self._display = DisplayInfo(upright_aspect, first.color_primaries, first.color_trc)

    def timed(self, picture: av.VideoFrame, moment: Fraction, duration: Fraction) -> TimedFrame:
        tag(picture)
        if self._stills:
            rgb = self._upright(self._converter.rgb(picture, self._size))
            return TimedFrame(rgb, moment, duration, extras=PictureExtras(dtype=rgb.dtype))
        planes = planes_of(self._converter.planar(picture, self._size, self._colour))
        y, u, v = map(self._upright, planes)
        frame = evened(Yuv(y, u, v, *self._colour))
        shown = y.shape[0] / frame.y.shape[0], y.shape[1] / frame.y.shape[1]
        return TimedFrame(frame, moment, duration, display=self._display, shown=shown)

    def _upright(self, array: np.ndarray) -> np.ndarray:
        if not self._swap and self._steps == [1, 1]:
            return array
        turned = array.swapaxes(0, 1) if self._swap else array
        return np.ascontiguousarray(turned[:: self._steps[0], :: self._steps[1]])
