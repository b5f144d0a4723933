"""The frames that pass between decoders, applications and encoders."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# The shares of red and of blue in luma.
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


@dataclass(frozen=True, eq=False)
class Yuv:
    """A frame as codecs hold it: planes of bytes, with chroma at half of luma's even sides."""

    y: np.ndarray
    u: np.ndarray
    v: np.ndarray
    matrix: str = "bt601"
    full_range: bool = False


# An array holds bytes of RGB, as [height, width, 3].
Frame = np.ndarray | Yuv
# Gives a frame of the same kind, matrix and range, in fresh memory, and perhaps of another size.
Process = Callable[[Frame], Frame]


def size_of(frame: Frame) -> tuple[int, int]:
    """The frame's height and width."""
    height, width = (frame.y if isinstance(frame, Yuv) else frame).shape[:2]
    return height, width
