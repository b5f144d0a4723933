"""Resize and Upsample. Every mode works on one axis at a time."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.dtypes import saturated
from cocolab.graph.calls.references.registry import along, ints, reference, unsupported

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]


@dataclass(frozen=True)
class Stretch:
    """One axis. Its `scale` is not quite `after / before` where `after` had to be rounded."""

    axis: int
    before: int
    after: int
    scale: float
    crop: tuple[float, float] = (0.0, 1.0)

    @property
    def is_exact(self) -> bool:
        return math.isclose(self.before * self.scale, self.after, rel_tol=1e-6)

    def sources(self, transformation: Transformation, dtype: torch.dtype) -> Tensor:
        """Where in the input each element of the output comes from."""
        places, last = torch.arange(self.after, dtype=dtype), self.before - 1
        if transformation == "asymmetric":
            return places / self.scale
        if transformation == "align_corners":
            return places * last / max(self.after - 1, 1)
        if transformation == "tf_crop_and_resize":
            start, end = self.crop
            if self.after == 1:
                return places + (start + end) / 2 * last
            return start * last + places * (end - start) * last / (self.after - 1)
        if transformation == "pytorch_half_pixel" and self.after == 1:
            return places
        centres = (places + 0.5) / self.scale
        if transformation == "half_pixel_symmetric" and not self.is_exact:
            centres = centres + (self.before - self.after / self.scale) / 2
        return centres if transformation == "tf_half_pixel_for_nn" else centres - 0.5


@reference("Resize", "Upsample")
def resize(
    x: Tensor,
    mode: Literal["nearest", "linear", "cubic"],
    opset: int,
    roi: Tensor | None = None,
    scales: Tensor | list[float] | None = None,
    sizes: Tensor | None = None,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "asymmetric",  # as it was before opset 11
    nearest_mode: Rounding = "floor",
    keep_aspect_ratio_policy: Policy = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
) -> Tensor:
    transformation = coordinate_transformation_mode
    cropping = transformation == "tf_crop_and_resize"
    stretches = _stretches(
        x, axes, scales, sizes, keep_aspect_ratio_policy, roi if cropping else None
    )
    if transformation == "align_corners" and not all(stretch.is_exact for stretch in stretches):
        # ONNX's own tests then align with the unrounded size, and onnxruntime with the rounded.
        raise unsupported("Resize", "align_corners and scales that give a fractional size")
    result = x if mode == "nearest" or x.is_floating_point() else x.double()
    if mode == "linear" and not antialias and _is_bilinear(result, stretches, transformation):
        sides, corners = [s.after for s in stretches], transformation == "align_corners"
        result = F.interpolate(result, sides, mode="bilinear", align_corners=corners)
        stretches = []

    outside = torch.tensor(False)
    for stretch in stretches:
        if mode == "nearest":
            # Which way a near tie falls shows in the result, and runtimes decide it in float32.
            sources = stretch.sources(transformation, torch.float32)
            rounding = "ceil" if opset < 11 and stretch.scale < 1 else nearest_mode
            nearest = _rounded(sources, rounding).clamp(0, stretch.before - 1)
            result = _picked(result, stretch.axis, nearest)
        else:
            sources = stretch.sources(transformation, torch.float64)
            width = 1 / min(stretch.scale, 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            result = _blended(result, stretch, sources, width, cubic, bool(exclude_outside))
        if cropping:
            beyond = (sources.float() < 0) | (sources.float() > stretch.before - 1)
            outside = outside | along(beyond, stretch.axis, x.dim())
    if cropping:
        result = result.masked_fill(outside, extrapolation_value)
    return result if result.dtype == x.dtype else saturated(result, x.dtype)


def _stretches(
    x: Tensor,
    axes: list[int] | None,
    scales: Tensor | list[float] | None,
    sizes: Tensor | None,
    policy: Policy,
    roi: Tensor | None,
) -> list[Stretch]:
    """The axes that change."""
    chosen = [range(x.dim())[axis] for axis in axes or range(x.dim())]
    befores = [x.shape[axis] for axis in chosen]
    if afters := ints(sizes):
        factors = [a / b if b else 1.0 for a, b in zip(afters, befores, strict=True)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(chosen)
            afters = [int(factors[0] * before + 0.5) for before in befores]
    else:
        factors = scales.tolist() if isinstance(scales, Tensor) else scales or []
        if len(factors) != len(chosen) or min(factors) <= 0:
            raise ValueError(f"it needs sizes, or {len(chosen)} positive scales")
        afters = [int(np.float32(f) * np.float32(b)) for f, b in zip(factors, befores, strict=True)]
    crops = [(0.0, 1.0)] * len(chosen)
    if roi is not None and roi.numel():
        crops = [(start, end) for start, end in roi.reshape(2, -1).T.tolist()]
    every = (Stretch(*given) for given in zip(chosen, befores, afters, factors, crops, strict=True))
    return [s for s in every if s.scale != 1 or s.crop != (0, 1)]


def _is_bilinear(x: Tensor, stretches: list[Stretch], transformation: Transformation) -> bool:
    """Whether torch's own bilinear interpolation gives the same."""
    return (
        x.dim() == 4
        and [stretch.axis for stretch in stretches] == [2, 3]
        and transformation in ("half_pixel", "pytorch_half_pixel", "align_corners")
        and all(stretch.is_exact and stretch.after > 1 for stretch in stretches)
    )


def _rounded(sources: Tensor, rounding: str) -> Tensor:
    shifted = sources.double() + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(
        rounding, 0
    )
    return (
        shifted.ceil() if rounding in ("ceil", "round_prefer_floor") else shifted.floor()
    ).long()


def _picked(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """As `index_select`, which is several times slower along the last axis."""
    if axis < x.dim() - 1:
        return x.index_select(axis, places)
    return x.gather(axis, places.expand(*x.shape[:-1], -1))


def _blended(
    x: Tensor,
    stretch: Stretch,
    sources: Tensor,
    width: float,
    cubic: float | None,
    exclude_outside: bool,
) -> Tensor:
    """Weighted sums of the neighbours of each source, under a filter widened `width` times."""
    reach = math.ceil(width * (1 if cubic is None else 2))
    neighbours = sources.floor() + torch.arange(1 - reach, reach + 1)[:, None]
    d = (neighbours - sources).abs() / width
    if cubic is None:
        weights = (1 - d).clamp(min=0)
    else:
        near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (d - 1) * (d - 2) ** 2
        weights = torch.where(d <= 1, near, far) * (d < 2)
    inside = neighbours.clamp(0, stretch.before - 1)
    if exclude_outside:
        weights = weights * (neighbours == inside)
    weights = (weights / weights.sum(0)).to(x.dtype)
    first, *others = (
        _picked(x, stretch.axis, places) * along(weight, stretch.axis, x.dim())
        for places, weight in zip(inside.long(), weights, strict=True)
    )
    return sum(others, first)
