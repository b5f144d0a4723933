"""The arithmetic between a frame's bytes and a network's pictures, for each kind of frame."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cocolab.apps.colours import from_rgb, luma_and_chroma, mixed, to_rgb
from cocolab.apps.frames import Frame, Yuv

Planes = tuple[Tensor, ...]  # bytes, as floats
_ROUNDING = 0.5  # as a cast to bytes only cuts the fraction off


@dataclass(frozen=True)
class RgbFormat:
    matrix = "bt601"

    def shapes(self, height: int, width: int) -> list[tuple[int, ...]]:
        return [(1, height, width, 3)]

    def planes_of(self, frame: Frame) -> list[np.ndarray]:
        assert isinstance(frame, np.ndarray)
        return [frame[None].astype(np.float32)]

    def frame_of(self, planes: list[np.ndarray]) -> Frame:
        return planes[0][0].astype(np.uint8)

    def rgb(self, planes: Planes) -> Tensor:
        return mixed(planes[0].permute(0, 3, 1, 2), np.eye(3) / 255)

    def luma(self, planes: Planes) -> Tensor:
        return mixed(planes[0].permute(0, 3, 1, 2), from_rgb()[:1] / 255)

    def chroma(self, planes: Planes) -> Tensor:
        return mixed(planes[0].permute(0, 3, 1, 2), from_rgb()[1:] / 255)

    def from_rgb(self, rgb: Tensor) -> Planes:
        return (_bytes(rgb, 255 * np.eye(3), 0).permute(0, 2, 3, 1),)

    def from_luma(self, luma: Tensor, chroma: Tensor, mode: str) -> Planes:
        both = torch.cat([luma, resized(chroma, luma.shape[2:], mode)], 1)
        return (_bytes(both, 255 * to_rgb(), 0).permute(0, 2, 3, 1),)


@dataclass(frozen=True)
class YuvFormat:
    matrix: str
    full_range: bool

    @property
    def _levels(self) -> tuple[int, int, int]:
        """Black, and the spans of luma and of chroma."""
        return (0, 255, 255) if self.full_range else (16, 219, 224)

    def shapes(self, height: int, width: int) -> list[tuple[int, ...]]:
        return [(1, 1, height, width), (1, 2, height // 2, width // 2)]

    def planes_of(self, frame: Frame) -> list[np.ndarray]:
        assert isinstance(frame, Yuv)
        chroma = np.stack([frame.u, frame.v], dtype=np.float32)
        return [frame.y[None, None].astype(np.float32), chroma[None]]

    def frame_of(self, planes: list[np.ndarray]) -> Frame:
        (y,), (u, v) = (plane[0].astype(np.uint8) for plane in planes)
        return Yuv(y, u, v, self.matrix, self.full_range)

    def rgb(self, planes: Planes) -> Tensor:
        luma = self.luma(planes)
        both = torch.cat([luma, resized(self.chroma(planes), luma.shape[2:])], 1)
        return mixed(both, to_rgb(self.matrix))

    def luma(self, planes: Planes) -> Tensor:
        black, span, _ = self._levels
        return mixed(planes[0], np.eye(1) / span, -black / span)

    def chroma(self, planes: Planes) -> Tensor:
        return mixed(planes[1], np.eye(2) / self._levels[2], -128 / self._levels[2])

    def from_rgb(self, rgb: Tensor) -> Planes:
        return self.from_luma(*luma_and_chroma(rgb.clamp(0, 1), self.matrix), "bilinear")

    def from_luma(self, luma: Tensor, chroma: Tensor, mode: str) -> Planes:
        black, luma_span, chroma_span = self._levels
        chroma = resized(chroma, (luma.shape[2] // 2, luma.shape[3] // 2), mode)
        return _bytes(luma, luma_span * np.eye(1), black), _bytes(
            chroma, chroma_span * np.eye(2), 128
        )


PixelFormat = RgbFormat | YuvFormat


def pixel_format_of(frame: Frame) -> PixelFormat:
    return YuvFormat(frame.matrix, frame.full_range) if isinstance(frame, Yuv) else RgbFormat()


def _bytes(pictures: Tensor, rows: np.ndarray, offset: float) -> Tensor:
    return mixed(pictures, rows, offset + _ROUNDING).clamp(0, 255)


def resized(pictures: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    """Resizes pictures. To shrink, it first averages whole pixels, as interpolation would alias."""
    factors = [max(1, old // new) for old, new in zip(pictures.shape[2:], size, strict=True)]
    if max(factors) > 1:  # a convolution, as an average pool would leave the tiles
        weight = torch.eye(pictures.shape[1], device=pictures.device)
        weight = weight[..., None, None].repeat(1, 1, *factors)
        pictures = functional.conv2d(pictures, weight / math.prod(factors), stride=factors)
    if pictures.shape[2:] == tuple(size):
        return pictures
    return functional.interpolate(pictures, tuple(size), mode=mode)
