"""Each application as one module, from a frame's bytes to the result's, ready to compile."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from cocolab.apps.colours import from_rgb, mixed, to_rgb
from cocolab.apps.network_io import NetworkSpec, Size
from cocolab.apps.pixel_formats import PixelFormat, Planes, resized

STYLED_PIXELS = 1920 * 1080  # at most; in a larger picture the strokes would be specks
COLOURED_SIDE, LONGEST_COLOURED_SIDE = 144, 1024
_MULTIPLE, _SHORTEST = 4, 16  # of a side, for two strides of 2 and reflections at that size


class Pipeline(nn.Module):
    def __init__(self, spec: NetworkSpec, pixel_format: PixelFormat, size: Size) -> None:
        super().__init__()
        self.network, self._spec = spec.network, spec
        self._format, self._size = pixel_format, size
        self._multiple = max(_MULTIPLE, spec.multiple)

    def _run(self, picture: Tensor) -> Tensor:
        white = self._spec.white
        return self.network(picture) if white == 1 else self.network(picture * white) / white

    def _working_size(self, zoom: float) -> Size:
        multiple = self._multiple
        height, width = (max(round(side * zoom / multiple), 1) * multiple for side in self._size)
        return self._spec.only_size or (max(height, _SHORTEST), max(width, _SHORTEST))

    def _run_padded(self, picture: Tensor, multiple: int, shortest: int) -> Tensor:
        """Runs the network with its sides padded to fit, as resizing by a pixel would blur."""
        (height, width), zoom = self._size, self._spec.zoom
        fitting = (max(side + -side % multiple, shortest) for side in self._size)
        tall, wide = self._spec.only_size or fitting
        is_padded = (tall, wide) != self._size
        if is_padded:
            picture = functional.pad(picture, (0, wide - width, 0, tall - height), mode="replicate")
        made = resized(self._run(picture), (zoom * tall, zoom * wide), "bicubic")
        return made[..., : zoom * height, : zoom * width] if is_padded else made


class Style(Pipeline):
    def forward(self, *planes: Tensor) -> Planes:
        (height, width), rgb = self._size, self._format.rgb(planes)
        is_too_large = height * width > STYLED_PIXELS
        if is_too_large or self._spec.only_size:
            working = self._working_size((STYLED_PIXELS / height / width) ** 0.5)
            styled = self._run(resized(rgb, working))
            return self._format.from_rgb(resized(styled, self._size, "bicubic"))
        return self._format.from_rgb(self._run_padded(rgb, self._multiple, _SHORTEST))


class Colour(Pipeline):
    """Colours a small copy of the picture. Luma, which holds the detail, goes through untouched."""

    def forward(self, *planes: Tensor) -> Planes:
        spec, luma = self._spec, self._format.luma(planes)
        zoom = min(COLOURED_SIDE / min(self._size), LONGEST_COLOURED_SIDE / max(self._size))
        small = resized(luma, self._working_size(zoom))
        answer = self._run(small if spec.takes == 1 else mixed(small, np.ones((3, 1))))
        as_rgb = to_rgb()[:, 1:] if spec.gives == 2 else np.eye(3)
        chroma = mixed(answer, from_rgb(self._format.matrix)[1:] @ as_rgb)
        return self._format.from_luma(luma, chroma, "bilinear")


class SuperResolution(Pipeline):
    def forward(self, *planes: Tensor) -> Planes:
        pixel_format, takes_rgb = self._format, self._spec.takes == 3
        picture = pixel_format.rgb(planes) if takes_rgb else pixel_format.luma(planes)
        larger = self._run_padded(picture, self._spec.multiple, shortest=1)
        if takes_rgb:
            return pixel_format.from_rgb(larger)
        return pixel_format.from_luma(larger, pixel_format.chroma(planes), "bicubic")


PIPELINES = {"style": Style, "colour": Colour, "super-resolution": SuperResolution}
