"""A short video that is held in memory, to be read more than once."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from cocolab.apps.media.pictures import Size
from cocolab.apps.media.pipeline import convert, issue_warnings, prefetch
from cocolab.apps.media.planes import Converter, picture_of
from cocolab.apps.media.sources import checked_size, open_source
from cocolab.apps.media.timed_frames import FrameRequest
from cocolab.errors import InputError
from cocolab.support.options import whole_number


@dataclass(frozen=True, eq=False)
class Clip:
    """Frames of one size, as images or arrays, and how many play in a second."""

    frames: Sequence[Any]
    fps: float

    @classmethod
    def read(cls, source: Any, *, size: Size = (640, 640), frames: int = 600) -> "Clip":
        """At most so many of the first frames of any source of `convert`, as bytes of RGB.

        They are scaled to fit in `size`.
        """
        most, converter = whole_number("frames", frames, 1, sys.maxsize), Converter()
        opened = open_source(source, FrameRequest(checked_size(size), square=True))
        with closing(prefetch(opened, opened.timed_frames)) as timed_frames:
            some = islice((timed.frame for timed in timed_frames if timed.frame is not None), most)
            read = [np.array(converter.rgb(picture_of(frame))) for frame in some]
        issue_warnings(opened)
        if not read:
            raise InputError(f"No frame came from {opened.name}.")
        return cls(read, float(opened.rate))

    def save(self, destination: str | os.PathLike[str]) -> None:
        """Write it to any destination of `convert`."""
        convert(lambda same: same, self.frames, destination, fps=self.fps)
