"""Reading an image at places that lie between its pixels."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.convolutions import AS_THE_WEIGHT
from cocolab.graph.calls.references.dtypes import precise
from cocolab.graph.calls.references.registry import along, ints, reference, unsupported
from cocolab.graph.calls.references.sliding import Sliding


@reference("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Tensor:
    if x.dim() != 4 and (x.dim() != 5 or "cubic" in mode):
        raise unsupported("GridSample", f"mode={mode!r} in {x.dim() - 2} dimensions")
    image, name = precise(x), {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(image, grid.to(image), name, padding_mode, bool(align_corners)).to(x.dtype)


@reference("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, align_corners: int) -> Tensor:
    return F.affine_grid(theta, ints(size), bool(align_corners))


@reference("DeformConv", ignores=AS_THE_WEIGHT)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    group: int,
    offset_group: int,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    **window: list[int],
) -> Tensor:
    if x.dim() != 4:
        raise unsupported("DeformConv", f"{x.dim() - 2} spatial dimensions")
    sliding, sides = Sliding.of(w.shape[2:], **window), offset.shape[2:]
    # [image and offset group, kernel row, kernel column, row, column] for each of the two axes
    offsets = offset.double().reshape(-1, *sliding.kernel, 2, *sides).unbind(3)
    grid = []
    for axis in (1, 0):  # torch takes x before y
        taps = along(torch.arange(sliding.kernel[axis]) * sliding.dilations[axis], axis, 4)
        starts = along(torch.arange(sides[axis]) * sliding.strides[axis], 2 + axis, 4)
        places = taps + starts - sliding.margins[axis][0] + offsets[axis]
        grid.append((2 * places.flatten(1, 3) + 1) / x.shape[2 + axis] - 1)
    images = x.reshape(len(x) * offset_group, -1, *x.shape[2:])
    # In float64, as the way through coordinates from -1 to 1 would blur the pixels' centres.
    samples = F.grid_sample(images.double(), torch.stack(grid, -1), align_corners=False).to(x)
    if mask is not None:
        samples = samples * mask.reshape(len(images), 1, -1, sides[1])
    columns = samples.reshape(len(x), -1, *sides)
    return F.conv2d(columns, w.reshape(len(w), -1, 1, 1), b, groups=group)
