"""Compares a layer in int8 with the same layer in float32."""

import numpy as np
import torch
from torch import Tensor

from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import LARGEST_ACTIVATION, Levels, codes_and_scales, with_gains

# Of `relative_error`. The layers of ordinary networks have 0.005 to 0.05.
TOLERANCE = 0.06
_NOISE = 2.0**-22  # outputs that differ by less than this share are equal
_QUIET = 1 / 8
_FEWEST_OUTPUTS, _MOST_FILTERS = 4, 4096
_DEVIATIONS_IN_A_MEDIAN = 1.4826  # as in a normal distribution


def is_spoilt(found: Tensor, wanted: Tensor, *, is_corrected: bool = False) -> bool:
    """Whether outputs, as `[row, filter]`, are too far off.

    If a bias will correct their mean error, that need only be small beside the outputs themselves.
    """
    if not wanted.numel():
        return False
    step = ceil_div(wanted.shape[1], _MOST_FILTERS)  # a vocabulary is judged by some of its words
    found, wanted = found[:, ::step], wanted[:, ::step]
    shifts = (found - wanted).mean(dim=0) * is_corrected
    is_shifted = bool(shifts.square().mean() > TOLERANCE**2 * wanted.square().mean())
    return (
        is_shifted
        or relative_error(found - shifts, wanted, spreads_of(wanted.double())) > TOLERANCE
    )


def spoils_a_sum(found: Tensor, wanted: Tensor, reaches: Tensor) -> bool:
    """Whether a residual, as `[pixel, channel]`, is too far off.

    A channel that is mostly quiet carries what it has to say in its peaks, so it is measured
    against a share of them, or of the usual channel's spread if that is less.
    """
    spreads = spreads_of(wanted.double())
    units = spreads.maximum(_QUIET * reaches.clamp(max=spreads.median()))
    return relative_error(found, wanted, units) > TOLERANCE


def relative_error(found: Tensor, wanted: Tensor, units: Tensor) -> float:
    """Return the root mean square error, with a unit for each filter."""
    errors = (found.double() - wanted).square().mean(dim=0).sqrt()
    return float((errors / units).nan_to_num(0).clamp(max=1).square().mean().sqrt())


def spreads_of(outputs: Tensor) -> Tensor:
    """Estimate each filter's deviation from medians, so that a few large outputs hide no others.

    Equal outputs, as of a blank background or a fill value, count once. A filter that has too few
    others takes the size of the whole layer's outputs. One that training has switched off is taken
    to reach as far as the float32 noise of the others.
    """
    ordered = _sorted(outputs.T)
    ordered[:, 1:][ordered.diff() <= _NOISE * ordered[:, 1:].abs()] = torch.nan
    counts = (~ordered.isnan()).sum(dim=1, keepdim=True)
    medians = _sorted(ordered).gather(1, ((counts - 1) // 2).clamp(min=0))
    middle = (counts / 2 + counts.sqrt()).long().minimum(counts - 1)  # with few, it errs high
    spreads = _DEVIATIONS_IN_A_MEDIAN * _sorted((ordered - medians).abs()).gather(
        1, middle.clamp(min=0)
    )
    spreads = spreads.where(counts >= _FEWEST_OUTPUTS, outputs.square().nanmean().sqrt())[:, 0]
    return spreads.clamp(min=_NOISE * spreads.median())


def _sorted(rows: Tensor) -> Tensor:
    """Sort each row, with NaN last. NumPy does so many times as quickly as torch."""
    return torch.from_numpy(np.sort(rows.contiguous().numpy()))


def as_in_int8(x: Tensor, weight: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
    """Round a layer's input and weight to the numbers that its int8 kernel multiplies."""
    codes, scales = codes_and_scales(with_gains(weight.numpy(), levels.gains))
    return levels.scale * _steps(x, levels, weight.ndim), torch.from_numpy(codes * scales)


def on_levels(pictures: Tensor, levels: Levels) -> Tensor:
    """Round pictures to the levels, and give them in their own units again."""
    return _steps(pictures, levels, 4) / torch.from_numpy(levels.reciprocals).view(-1, 1, 1)


def _steps(x: Tensor, levels: Levels, rank: int) -> Tensor:
    steps = (x * torch.from_numpy(levels.reciprocals).view(-1, *[1] * (rank - 2))).round()
    return steps.clamp(-levels.zero_point, LARGEST_ACTIVATION - levels.zero_point)
