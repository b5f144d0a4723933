"""What travels down the pipeline: a frame, with all that must arrive beside it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from cocolab.apps.frames import Frame
from cocolab.apps.media.pictures import Size, Wrapping

UNSPECIFIED = 2  # as a colour tag of ITU-T H.273


class Look(NamedTuple):
    """How a player is to show the pixels."""

    aspect: Fraction = Fraction(1)  # of one pixel
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED


@dataclass(frozen=True, eq=False)
class Shot:
    frame: Frame | None  # None if it only carries sound
    time: Fraction  # in seconds, like the duration
    duration: Fraction
    sound: tuple[av.Packet, ...] = ()
    look: Look = field(default_factory=Look)
    wrapping: Wrapping = field(default_factory=Wrapping)
    file: Path | None = None  # the still picture that it was read from
    shown: tuple[float, float] = (1, 1)  # the shares of height and width that are not padding
    dropped: int = 0  # stale frames before this one

    def overtaken_by(self, newer: "Shot") -> "Shot":
        """A live source drops the older frame, but none of the sound."""
        both = self.frame is not None and newer.frame is not None
        return replace(
            self if newer.frame is None else newer,
            sound=self.sound + newer.sound,
            dropped=self.dropped + both,
        )


class Wanted(NamedTuple):
    """The form in which a source is to give its frames."""

    size: Size | None = None  # to fit in
    stills: bool = False  # RGB of any size. Otherwise all have the first one's size
    square: bool = False  # pixels


@dataclass
class Source:
    shots: Generator[Shot, None, None]
    name: str
    rate: Fraction  # frames a second, on average
    tick: Fraction  # every time is a multiple of this
    total: int | None = None
    start: Fraction = Fraction(0)
    sound: Sequence[av.AudioStream] = ()
    live: bool = False  # it does not wait for its reader
    endless: bool = False  # Ctrl-C is the usual way to end it
    plays: int = 0  # how often an animation runs, with 0 for ever
    remarks: list[str] = field(default_factory=list)  # warnings, for the caller's thread to give
