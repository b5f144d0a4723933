"""The moments of a Winograd layer, whose unknowns are places and not taps.

A square of outputs is `A (Σ u ⊙ v)`, summed over channels, where `v` holds the places of the patch
under it. That is linear in the weights `u`, so the fit is least squares as for any layer. Under a
metric Ω for a square's errors, X'X is the second moments of `v`, with the entry for places p and q
multiplied by `(A'ΩA)[p, q]`.

The layer meets only every second or fourth patch along an axis, but all are fair samples.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from cocolab.graph.windows import Padding
from cocolab.graph.winograd import TRANSFORMS, on_both_axes, output_size
from cocolab.pruning.calibration.moments import (
    LEAST_ROWS,
    Moments,
    Window,
    add_gram,
    cells_under,
    mirrored,
    overlapping_gram,
    side_by_side,
    some_positions,
)
from cocolab.support.progress import checkpoint

ROWS_PER_UNKNOWN = 3  # fewer than for taps, as a row holds a whole square of outputs
SAVING_BY_OVERLAP = {2: 5, 4: 8}  # by the square: how much less a position costs if all are taken
NUMBERS_AT_ONCE = 2**23


def moments_of_places(
    inputs: Sequence[Tensor],
    errors: Iterable[Tensor] | None,
    weight: Tensor,
    padding: Padding,
    metric: Tensor | None = None,
) -> Moments:
    """The moments for a target that is what `weight` makes of the inputs, plus the `errors`.

    `metric` says how the errors in a square's cells add up. By default they are independent.
    """
    (filters, channels, side, _), square = weight.shape, weight.shape[2] - 2
    transforms, columns = TRANSFORMS[square], weight[0].numel()
    to_places, to_cells = (on_both_axes(m, weight) for m in (transforms.inputs, transforms.outputs))
    metric = torch.eye(square**2, dtype=weight.dtype) if metric is None else metric
    metric = metric / metric.sum()  # so that a constant is its own mean

    sizes = [output_size(batch.shape, padding) for batch in inputs]
    # How many squares fit along each axis, at any shift, once the last one is made whole.
    grids = [
        (len(x), *(n + -n % square - square + 1 for n in s))
        for x, s in zip(inputs, sizes, strict=True)
    ]
    wanted = max(LEAST_ROWS, ROWS_PER_UNKNOWN * columns)
    positions = sum(samples * height * width for samples, height, width in grids)
    takes_all = positions <= SAVING_BY_OVERLAP[square] * wanted and len(set(sizes)) == 1
    patch, cells = Window((side, side), padding=padding), Window((square, square))

    zeros = weight.new_zeros
    if takes_all:
        xx = overlapping_gram(side_by_side(inputs), patch, *grids[0][1:])[None]
    else:
        xx = zeros(1, columns, columns)
    x, ex, e, ee = zeros(side**2, channels), zeros(side**2, filters, channels), *zeros(2, filters)
    chosen, count = some_positions(grids, positions if takes_all else wanted), 0
    for batch, where, error in zip_longest(inputs, chosen, errors or ()):
        count += where.shape[1]
        for some in where.split(max(1, NUMBERS_AT_ONCE // columns), dim=1):
            checkpoint()
            pixels = cells_under(batch, patch, *some)  # cell, row, channel
            x += to_places @ pixels.sum(dim=1)
            if not takes_all:
                add_gram(xx, pixels.permute(1, 2, 0).flatten(1)[None])
            if error is not None:
                lost = cells_under(error, cells, *some)
                weighed = _along_cells(metric, lost)
                ex.baddbmm_(_along_cells(to_cells.T, weighed).mT, _along_cells(to_places, pixels))
                e += weighed.sum(dim=(0, 1))
                ee += (weighed * lost).sum(dim=(0, 1))

    xx = xx if takes_all else mirrored(xx)
    coupling = to_cells.T @ metric @ to_cells / count
    for strip in xx.view(channels, side**2, channels, side**2):  # in place, as it may be gigabytes
        strip.copy_(_along_cells(to_places, strip) @ to_places.T * coupling[:, None])
    x = (x.T * (metric @ to_cells).sum(dim=0) / count).reshape(1, 1, columns)
    ex = ex.permute(1, 2, 0).reshape(1, filters, columns) / count
    e, ee = (total.view(1, filters, 1) / count for total in (e, ee))

    dense = weight.reshape(1, filters, columns)
    yx, y = dense @ xx + ex, dense @ x.mT + e
    yy = (dense * (yx + ex)).sum(dim=2, keepdim=True) + ee
    outputs = sum(len(x) * height * width for x, (height, width) in zip(inputs, sizes, strict=True))
    return Moments(outputs, xx, yx, x, y, (yy - y.square()).clamp(min=0))


def _along_cells(matrix: Tensor, values: Tensor) -> Tensor:
    """Applies the matrix to the first axis."""
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])
