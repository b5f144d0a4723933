"""What travels down the pipeline: timed frames, and the source that they come from."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from cocolab.apps.frames import Frame
from cocolab.apps.media.pictures import PictureExtras, Size

UNSPECIFIED = 2  # as a colour tag of ITU-T H.273


class DisplayInfo(NamedTuple):
    """How a player is to show the pixels."""

    aspect: Fraction = Fraction(1)  # of one pixel
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED


@dataclass(frozen=True, eq=False)
class TimedFrame:
    """A frame, with its time and all else that must arrive beside it."""

    frame: Frame | None  # None if it only carries sound
    time: Fraction  # in seconds, like the duration
    duration: Fraction
    sound: tuple[av.Packet, ...] = ()
    display: DisplayInfo = field(default_factory=DisplayInfo)
    extras: PictureExtras = field(default_factory=PictureExtras)
    file: Path | None = None  # the still picture that it was read from
    shown: tuple[float, float] = (1, 1)  # the shares of height and width that are not padding
    dropped: int = 0  # stale frames before this one

    def replaced_by(self, newer: "TimedFrame") -> "TimedFrame":
        """Drops this frame for a newer one, as a live source does, but keeps the sound of both."""
        both = self.frame is not None and newer.frame is not None
        return replace(
            self if newer.frame is None else newer,
            sound=self.sound + newer.sound,
            dropped=self.dropped + both,
        )


class FrameRequest(NamedTuple):
    """The form in which a source is to give its frames."""

    size: Size | None = None  # to fit in
    stills: bool = False  # RGB of any size. Otherwise all have the first one's size
    square: bool = False  # pixels


@dataclass
class Source:
    """An open source: its frames, and what is known of their timing and sound."""

    timed_frames: Generator[TimedFrame, None, None]
    name: str
    rate: Fraction  # frames a second, on average
    tick: Fraction  # every time is a multiple of this
    total: int | None = None
    start: Fraction = Fraction(0)
    sound: Sequence[av.AudioStream] = ()
    live: bool = False  # it does not wait for its reader
    endless: bool = False  # Ctrl-C is the usual way to end it
    plays: int = 0  # how often an animation runs, with 0 for ever
    warnings: list[str] = field(default_factory=list)  # for the caller's thread to issue
