"""Operators on boxes."""

import itertools
import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cocolab.graph.calls.references.registry import reference


@reference("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    center_point_box: Literal[0, 1],
    max_output_boxes_per_class: Tensor | int = 0,
    iou_threshold: Tensor | float = 0,
    score_threshold: Tensor | float = -math.inf,
) -> Tensor:
    first, second = boxes.detach().split(2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = torch.minimum(first, second).numpy(), torch.maximum(first, second).numpy()
    areas, most = (highs - lows).prod(-1), int(max_output_boxes_per_class)
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    passed, threshold = ranked > float(score_threshold), float(iou_threshold)

    selected = []
    for image, kind in itertools.product(*map(range, scores.shape[:2])):
        low, high, area = lows[image], highs[image], areas[image]
        left, count = order[image, kind][passed[image, kind]].numpy(), 0
        while len(left) and count < most:  # many tiny steps, at which numpy is the quicker
            best, left, count = left[0], left[1:], count + 1
            selected.append((image, kind, best))
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = sides.clip(min=0).prod(-1)
            with np.errstate(invalid="ignore"):  # two empty boxes give NaN, and both stay
                left = left[~(shared / (area[best] + area[left] - shared) > threshold)]
    return torch.tensor(selected, dtype=torch.int64).reshape(len(selected), 3)


@reference("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Tensor:
    centred = coordinate_transformation_mode == "half_pixel"
    starts, ends = (rois.detach() * spatial_scale - (0.5 if centred else 0)).split(2, 1)
    extents = ends - starts if centred else (ends - starts).clamp(min=1)
    pixels = x.movedim(1, -1).contiguous()  # so that each pixel's channels are fetched together
    pooled = x.new_zeros(len(rois), output_height, output_width, x.shape[1])
    for number, (image, (left, top), (width, height)) in enumerate(
        zip(batch_indices.tolist(), starts, extents, strict=True)
    ):
        rows, down = _corners(top, height, output_height, sampling_ratio, x.shape[2])
        columns, across = _corners(left, width, output_width, sampling_ratio, x.shape[3])
        if rows.numel() and columns.numel():
            # [bin row, bin column, corners down, corners across, channel]
            terms = pixels[image][rows[:, None, :, None], columns[None, :, None, :]]
            terms = terms * (down[:, None, :, None] * across[None, :, None, :])[..., None]
            # ONNX's maximum is over the weighted corners, and not over the four-corner samples.
            pooled[number] = 4 * terms.mean((2, 3)) if mode == "avg" else terms.amax((2, 3))
    return pooled.movedim(-1, 1)


def _corners(
    start: Tensor, extent: Tensor, bins: int, ratio: int, side: int
) -> tuple[Tensor, Tensor]:
    """For each bin along one axis, the pixels on both sides of its samples, and their weights."""
    size = extent / bins
    samples = ratio if ratio > 0 else max(math.ceil(size), 0)
    places = (
        start + torch.arange(bins)[:, None] * size + (torch.arange(samples) + 0.5) * size / samples
    )
    inside = (places >= -1) & (places <= side)
    places = places.clamp(0, side - 1)
    low, fraction = places.long(), places.frac()
    pixels = torch.cat([low, (low + 1).clamp(max=side - 1)], 1)
    return pixels, torch.cat([(1 - fraction) * inside, fraction * inside], 1)
