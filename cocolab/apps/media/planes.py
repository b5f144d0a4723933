"""Converts between FFmpeg's pictures and frames. Ordinary 8-bit 4:2:0 video passes as it is."""

from dataclasses import replace
from typing import cast

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from cocolab.apps.frames import MATRICES, Frame, Yuv
from cocolab.apps.media.pictures import Size, check_size
from cocolab.apps.media.timed_frames import UNSPECIFIED
from cocolab.errors import InputError
from cocolab.support.options import refuse_unknown

Colour = tuple[str, bool]  # the matrix, and whether the range is full

TAGS = {"bt709": 1, "bt601": 6, "bt2020": 9}  # of ITU-T H.273
_MATRIX_OF = {number: matrix for matrix, number in TAGS.items()} | {5: "bt601"}
_IN_SWSCALE = {"bt709": "itu709", "bt601": "itu601", "bt2020": "bt2020"}
# Without the last two, RGB comes out a level or two dark, and with blocky colours.
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Converter:
    """Converts pictures with swscale. It keeps tables between frames, so each thread needs one."""

    def __init__(self) -> None:
        self._swscale = VideoReformatter()

    def planar(self, picture: av.VideoFrame, size: Size, colour: Colour) -> av.VideoFrame:
        """Converts to 8-bit 4:2:0, of this size and colour."""
        is_plain = picture.format.name in ("yuv420p", "yuvj420p")
        its_colour = _MATRIX_OF.get(picture.colorspace), _is_full(picture)
        if is_plain and (picture.width, picture.height) == size and its_colour == colour:
            return picture
        matrix, full_range = colour
        target = {"dst_colorspace": _IN_SWSCALE[matrix], "dst_color_range": range_tag(full_range)}
        return self._converted(picture, size, "yuv420p", target)

    def rgb(self, picture: av.VideoFrame, size: Size | None = None) -> np.ndarray:
        size = size or (picture.width, picture.height)
        return self._converted(picture, size, "rgb24", {}).to_ndarray()

    def yuv(self, frame: Frame, size: Size) -> Yuv:
        picture = picture_of(frame)
        colour = colour_of(picture)
        return evened(Yuv(*planes_of(self.planar(picture, size, colour)), *colour))

    def _converted(self, picture: av.VideoFrame, size: Size, form: str, to: dict) -> av.VideoFrame:
        return self._swscale.reformat(
            picture,
            *size,
            form,
            src_color_range=range_tag(_is_full(picture)),
            interpolation=_ACCURATE if form == "rgb24" else Interpolation.BICUBIC,
            threads=1,
            **to,
        )


def tag(picture: av.VideoFrame) -> None:
    """Guesses a picture's matrix as players do, where it states none."""
    if _has_chroma(picture) and picture.colorspace in (0, UNSPECIFIED, 3):  # RGB's, and reserved
        picture.colorspace = TAGS[_usual_matrix(picture)]


def colour_of(picture: av.VideoFrame) -> Colour:
    """The matrix and range of a picture's planes, or those to give them if it has no chroma."""
    if not _has_chroma(picture):
        return _usual_matrix(picture), False
    return _MATRIX_OF.get(picture.colorspace, _usual_matrix(picture)), _is_full(picture)


def range_tag(full_range: bool) -> int:
    return ColorRange.JPEG if full_range else ColorRange.MPEG


def planes_of(picture: av.VideoFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The picture's Y, U and V planes, as views that keep it alive."""
    y, u, v = (
        np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in picture.planes
    )
    return y, u, v


def picture_of(frame: Frame) -> av.VideoFrame:
    if not isinstance(frame, Yuv):
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
    picture = av.VideoFrame(frame.y.shape[1], frame.y.shape[0], "yuv420p")
    for plane, values in zip(planes_of(picture), (frame.y, frame.u, frame.v), strict=True):
        plane[:] = values
    picture.colorspace, picture.color_range = TAGS[frame.matrix], range_tag(frame.full_range)
    return picture


def evened(frame: Yuv) -> Yuv:
    """Pads an odd side by repeating its last row or column of luma. Chroma already covers it."""
    return replace(frame, y=with_even_sides(frame.y))


def with_even_sides(array: np.ndarray) -> np.ndarray:
    padding = [(0, side % 2 if axis < 2 else 0) for axis, side in enumerate(array.shape)]
    return np.pad(array, padding, "edge") if any(after for _, after in padding) else array


def checked_yuv(frame: Frame) -> Yuv:
    if not isinstance(frame, Yuv):
        raise InputError(f"Given a Yuv frame, a process must give one, not {type(frame)}.")
    planes = frame.y, frame.u, frame.v
    are_bytes = all(
        isinstance(p, np.ndarray) and p.dtype == np.uint8 and p.ndim == 2 for p in planes
    )
    if not are_bytes or any(frame.y.shape != (2 * len(p), 2 * p.shape[1]) for p in planes[1:]):
        raise InputError("A Yuv frame has planes of uint8, with u and v at half of y's even sides.")
    refuse_unknown([frame.matrix], MATRICES, "matrix")
    check_size((frame.y.shape[1], frame.y.shape[0]), "The frame")
    return frame


def _is_full(picture: av.VideoFrame) -> bool:
    return picture.color_range == ColorRange.JPEG or picture.format.name.startswith("yuvj")


def _has_chroma(picture: av.VideoFrame) -> bool:
    return not picture.format.is_rgb and len(picture.format.components) >= 3


def _usual_matrix(picture: av.VideoFrame) -> str:
    is_hd = picture.width >= 1280 or picture.height > 576
    return "bt709" if is_hd and not picture.format.name.startswith("yuvj") else "bt601"
