"""Chooses a gain for each channel of a tensor, which the weights that read it are divided by.

One scale rounds a weak channel coarsely. A gain mends that, but makes the weights uneven instead
(SmoothQuant). So several strengths are fitted on half of the data, and tried on the other half.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cocolab.compiler.calibration.comparison import on_levels, spreads_of
from cocolab.compiler.calibration.readings import Reading
from cocolab.compiler.calibration.watching import largest_taps, middles, products, with_headroom
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import LARGEST_WEIGHT, Levels, with_gains

STRENGTHS = (0.25, 0.5, 0.75, 1)  # at 1, all channels reach equally far
_WORTHWHILE = 0.95  # of the error with no gains
_LEFT_BY_COMPENSATION = 0.2  # of the squared error of rounding each weight to the nearest
_LEAST_GAIN = 2.0**-48  # so that the weights stay finite
_WEAKEST = 1 / 256  # of the strongest channel's effect, is what any other is taken to have
_MOST_FILTERS, _MOST_ROWS = 128, 512


class Reader(NamedTuple):
    """A layer's weight, as a convolution's, and what one call of it has read."""

    weight: Tensor
    reading: Reading


def best_gains(readers: Sequence[Reader], *, is_residual: bool) -> Tensor | None:
    """Find the gains with which the readers, and perhaps a residual sum, are least in error."""
    whole = torch.cat([each.reading.ends.rows for each in readers]) if readers else torch.zeros(0)
    if not STRENGTHS or not whole.any():
        return None
    ends = with_headroom(torch.cat([each.reading.ends.rows.chunk(2)[0] for each in readers]))
    channels = ends.shape[1]
    tried = [(each.weight, each.reading.windows.rows.chunk(2)[-1]) for each in readers]
    trials = [_trial(weight, windows) for weight, windows in tried]
    if is_residual:
        pixels = [middles(windows) for _, windows in tried]
        trials.append(_trial(torch.ones(channels, 1, 1, 1), torch.cat(pixels)))

    def error(gains: Tensor) -> float:
        levels = Levels.spanning(*best_range(ends * gains), tuple(gains.tolist()))
        return sum(trial(levels) for trial in trials)

    ones = torch.ones(channels)
    sizes = torch.stack([_sizes(each.weight, channels) for each in readers]).amax(dim=0)
    choices = [(strength, each) for strength in STRENGTHS for each in (sizes, ones)]
    errors = [error(_gains(*choice, reaches_of(ends))) for choice in choices]
    if not min(errors) < _WORTHWHILE * error(ones):
        return None
    return _gains(*choices[errors.index(min(errors))], reaches_of(with_headroom(whole)))


def best_range(ends: Tensor) -> tuple[float, float]:
    """Find the range that holds these ends of rescaled channels."""
    return float(ends.min()), float(ends.max())


def reaches_of(ends: Tensor) -> Tensor:
    return ends.abs().amax(dim=0)


def filled(gains: Tensor, reaches: Tensor) -> Tensor:
    """Give a gain to each channel that no weight reads, marked by NaN, so that it fits in."""
    known = gains.nan_to_num(0)
    fitting = ((known * reaches).max() / (2 * reaches)).nan_to_num(1).clamp(max=known.max())
    return gains.where(~gains.isnan(), fitting.clamp(min=_LEAST_GAIN))


def _sizes(weight: Tensor, channels: int) -> Tensor:
    """Measure the weights that read each channel, in units of their filters' largest."""
    kernels = largest_taps(weight)
    kernels.div_(kernels.amax(dim=1, keepdim=True)).nan_to_num_(0).square_()
    return (
        kernels.view(channels // weight.shape[1], -1, weight.shape[1]).sum(dim=1).sqrt().flatten()
    )


def _gains(strength: float, sizes: Tensor, reaches: Tensor) -> Tensor:
    """Move unevenness from channels of these reaches to weights of these sizes.

    A weak channel gets a range wider than its own, since its weights would else round to zero.
    """
    effects = sizes.double() * reaches
    if not effects.any():
        return torch.ones_like(sizes)
    gains = sizes / effects.clamp(min=_WEAKEST * effects.max()) ** strength
    gains = (gains / gains.max()).float().clamp(min=_LEAST_GAIN)
    return filled(gains.where(sizes > 0, torch.nan), reaches)


def _trial(weight: Tensor, windows: Tensor) -> Callable[[Levels], float]:
    """Make the function that gives a layer's mean squared error, in its filters' own spreads."""
    windows = windows[:: ceil_div(len(windows), _MOST_ROWS)]
    if weight.shape[1] == windows.shape[1]:
        weight = weight[:: ceil_div(len(weight), _MOST_FILTERS)]
    variances = spreads_of(products(windows, weight).double()).square()
    centred = windows - windows.mean(dim=0)  # the bias makes up for the mean

    def error(levels: Levels) -> float:
        rescaled = torch.from_numpy(with_gains(weight.numpy(), levels.gains))
        steps = rescaled.abs().amax(dim=(1, 2, 3), keepdim=True) / LARGEST_WEIGHT
        lost = ((rescaled / steps).round() * steps - rescaled).nan_to_num(0)
        of_weights = products(centred * torch.tensor(levels.gains).view(-1, 1, 1), lost)
        of_inputs = products(on_levels(windows, levels) - windows, weight)
        errors = of_inputs.double().square() + _LEFT_BY_COMPENSATION * of_weights.double().square()
        return float((errors.mean(dim=0) / variances).nan_to_num(0).clamp(max=1).mean())

    return error
