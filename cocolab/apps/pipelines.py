"""Each application as one module, from a frame's bytes to the result's, ready to compile."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from cocolab.apps.colours import from_rgb, mixed, to_rgb
from cocolab.apps.contract import Contract, Size
from cocolab.apps.forms import Form, Planes, resized

STYLED_PIXELS = 1920 * 1080  # at most; in a larger picture the strokes would be specks
COLOURED_SIDE, LONGEST_COLOURED_SIDE = 144, 1024
_MULTIPLE, _SHORTEST = 4, 16  # of a side, for two strides of 2 and reflections at that size


class Pipeline(nn.Module):
    def __init__(self, contract: Contract, form: Form, size: Size) -> None:
        super().__init__()
        self.network, self._contract = contract.network, contract
        self._form, self._size = form, size

    def _run(self, picture: Tensor) -> Tensor:
        white = self._contract.white
        return self.network(picture) if white == 1 else self.network(picture * white) / white

    def _working_size(self, zoom: float) -> Size:
        height, width = (max(round(side * zoom / _MULTIPLE), 1) * _MULTIPLE for side in self._size)
        return self._contract.only_size or (max(height, _SHORTEST), max(width, _SHORTEST))


class Style(Pipeline):
    def forward(self, *planes: Tensor) -> Planes:
        (height, width), rgb = self._size, self._form.rgb(planes)
        is_too_large = height * width > STYLED_PIXELS
        if is_too_large or self._contract.only_size:
            working = self._working_size((STYLED_PIXELS / height / width) ** 0.5)
            styled = self._run(resized(rgb, working))
            return self._form.from_rgb(resized(styled, self._size, "bicubic"))
        # Odd sides are padded, as resizing by a pixel or two would blur.
        down, across = (max(-side % _MULTIPLE, _SHORTEST - side) for side in self._size)
        if down or across:
            rgb = functional.pad(rgb, (0, across, 0, down), mode="replicate")
        styled = resized(self._run(rgb), rgb.shape[2:], "bicubic")
        return self._form.from_rgb(styled[..., :height, :width] if down or across else styled)


class Colour(Pipeline):
    """The network sees a small picture. Luma, which holds the detail, goes through untouched."""

    def forward(self, *planes: Tensor) -> Planes:
        contract, luma = self._contract, self._form.luma(planes)
        zoom = min(COLOURED_SIDE / min(self._size), LONGEST_COLOURED_SIDE / max(self._size))
        small = resized(luma, self._working_size(zoom))
        answer = self._run(small if contract.takes == 1 else mixed(small, np.ones((3, 1))))
        as_rgb = to_rgb()[:, 1:] if contract.gives == 2 else np.eye(3)
        chroma = mixed(answer, from_rgb(self._form.matrix)[1:] @ as_rgb)
        return self._form.from_luma(luma, chroma, "bilinear")


class SuperResolution(Pipeline):
    def forward(self, *planes: Tensor) -> Planes:
        form = self._form
        if self._contract.takes == 3:
            return form.from_rgb(self._run(form.rgb(planes)))
        return form.from_luma(self._run(form.luma(planes)), form.chroma(planes), "bicubic")


PIPELINES = {"style": Style, "colour": Colour, "super-resolution": SuperResolution}
