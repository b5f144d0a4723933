"""The moments of a Winograd layer, whose unknowns are places and not taps.

A square of outputs is `A (Σ u ⊙ v)`, summed over channels, where `v` holds the places of the patch
under it. That is linear in the weights `u`, so the fit is least squares as for any layer. Under a
metric Ω for a square's errors, X'X is the second moments of `v`, with the entry for places p and q
multiplied by `(A'ΩA)[p, q]`.

The layer meets only every second or fourth patch along an axis, but all are fair samples.
"""

import math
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
    as_rows,
    cells_under,
    mirrored,
    overlapping_gram,
    side_by_side,
    some_positions,
)
from cocolab.pruning.calibration.wide import FEW_ROWS, KernelMoments, means_of_cells
from cocolab.support.products import product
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
    square, sizes = weight.shape[2] - 2, [output_size(batch.shape, padding) for batch in inputs]
    grids = _grids(inputs, padding, square)
    positions, rows = (
        sum(map(math.prod, grids)),
        max(LEAST_ROWS, ROWS_PER_UNKNOWN * weight[0].numel()),
    )
    takes_all = positions <= SAVING_BY_OVERLAP[square] * rows and len(set(sizes)) == 1
    patch, cells = Window((square + 2, square + 2), padding=padding), Window((square, square))

    sums, columns = _Sums(weight, metric), weight[0].numel()
    if takes_all:
        gram = overlapping_gram(side_by_side(inputs), patch, *grids[0][1:])[None]
    else:
        gram = weight.new_zeros(1, columns, columns)
    chosen = some_positions(grids, positions if takes_all else rows)
    for batch, where, error in zip_longest(inputs, chosen, errors or ()):
        if takes_all and error is None:  # only a sum is left to find, so samples add up first
            first = where[:, where[0] == 0]
            sums.add_total(cells_under(batch.sum(dim=0)[None], patch, *first), where.shape[1])
            continue
        for some in where.split(max(1, NUMBERS_AT_ONCE // columns), dim=1):
            checkpoint()
            pixels = cells_under(batch, patch, *some)
            sums.add_total(pixels, some.shape[1])
            if error is not None:
                sums.add_errors(pixels, cells_under(error, cells, *some))
            if not takes_all:
                add_gram(gram, as_rows(pixels))
    outputs = sum(len(batch) * math.prod(size) for batch, size in zip(inputs, sizes, strict=True))
    return sums.moments(gram if takes_all else mirrored(gram), outputs)


def kernel_moments_of_places(
    inputs: Sequence[Tensor], weight: Tensor, padding: Padding
) -> KernelMoments:
    """The moments of a layer that is too wide, for a target that is what `weight` makes."""
    square = weight.shape[2] - 2
    grids = _grids(inputs, padding, square)
    patch, chosen = Window((square + 2,) * 2, padding=padding), some_positions(grids, FEW_ROWS)
    to_places, _, to_cells = (on_both_axes(matrix, weight) for matrix in TRANSFORMS[square])
    products, means = means_of_cells(
        _along_cells(to_places, cells_under(batch, patch, *where))
        for batch, where in zip(inputs, chosen, strict=True)
    )
    coupling = to_cells.T @ to_cells / len(to_cells)
    x = (means.T * to_cells.mean(dim=0)).reshape(1, 1, -1)
    return KernelMoments((products * coupling[..., None])[None], x, weight.flatten(1) @ x.mT)


def _grids(inputs: Sequence[Tensor], padding: Padding, square: int) -> list[tuple[int, ...]]:
    """Each batch's samples, and the squares that fit along each axis, at any shift.

    The last square is made whole.
    """
    return [
        (len(batch), *(n + -n % square - square + 1 for n in output_size(batch.shape, padding)))
        for batch in inputs
    ]


class _Sums:
    """Sums over patches: of their places `x`, of their squares' errors `e`, and of products."""

    def __init__(self, weight: Tensor, metric: Tensor | None) -> None:
        (filters, channels, side, _), zeros = weight.shape, weight.new_zeros
        inputs, _, outputs = TRANSFORMS[side - 2]
        self._to_places, self._to_cells = (
            on_both_axes(inputs, weight),
            on_both_axes(outputs, weight),
        )
        metric = torch.eye(len(self._to_cells), dtype=weight.dtype) if metric is None else metric
        self._metric = metric / metric.sum()  # so that a constant is its own mean
        self._dense, self._count = weight.reshape(1, filters, -1), 0
        self._x, self._ex = zeros(side**2, channels), zeros(side**2, filters, channels)
        self._e, self._ee = zeros(2, filters)

    def add_total(self, pixels: Tensor, count: int) -> None:
        """Takes what adds up to so many patches, as (cell, position, channel)."""
        self._count += count
        self._x += self._to_places @ pixels.sum(dim=1)

    def add_errors(self, pixels: Tensor, errors: Tensor) -> None:
        """Takes patches, and the errors in their squares, each as (cell, position, channel)."""
        weighed = _along_cells(self._metric, errors)
        by_place = _along_cells(self._to_cells.T, weighed)
        self._ex += product(by_place.mT, _along_cells(self._to_places, pixels))
        self._e += weighed.sum(dim=(0, 1))
        self._ee += (weighed * errors).sum(dim=(0, 1))

    def moments(self, gram: Tensor, positions: int) -> Moments:
        """Turns the X'X of the patches' pixels into that of places, in place, as it may be huge."""
        (places, channels), dense, count = self._x.shape, self._dense, self._count
        coupling = self._to_cells.T @ self._metric @ self._to_cells / count
        for strip in gram.view(channels, places, channels, places):
            strip.copy_(
                _along_cells(self._to_places, strip) @ self._to_places.T * coupling[:, None]
            )
        x = (self._x.T * (self._metric @ self._to_cells).sum(dim=0) / count).reshape(1, 1, -1)
        ex = self._ex.permute(1, 2, 0).reshape(dense.shape) / count
        e, ee = (total.view(1, -1, 1) / count for total in (self._e, self._ee))

        yx, y = product(dense, gram.mT) + ex, dense @ x.mT + e
        yy = (dense * (yx + ex)).sum(dim=2, keepdim=True) + ee
        return Moments(positions, gram, yx, x, y, (yy - y.square()).clamp(min=0))


def _along_cells(matrix: Tensor, values: Tensor) -> Tensor:
    """Applies the matrix to the first axis."""
    return product(matrix.contiguous(), values.flatten(1)).unflatten(1, values.shape[1:])
