"""Dense, CSR and FKW convolution as plain Numba loops: the ones to read first.

Each adds filters `first` up to `last` of one picture into `out`, which starts as the bias.
`x` is `[channel, row, column]`, and `window` is (stride, dilation, padding) for rows, then columns.
"""

import numpy as np
from numba import njit

Array = np.ndarray


@njit(nogil=True, error_model="numpy")
def add_tap(out: Array, x: Array, weight: float, tap_row: int, tap_col: int, window: Array) -> None:
    """`out += weight * x`, with x shifted by one tap. What falls on the padding is left out."""
    row_stride, col_stride = window[0, 0], window[1, 0]
    down = tap_row * window[0, 1] - window[0, 2]
    across = tap_col * window[1, 1] - window[1, 2]
    first = max(0, -(across // col_stride))
    last = min(out.shape[1], (x.shape[1] - 1 - across) // col_stride + 1)
    for row in range(out.shape[0]):
        if 0 <= row * row_stride + down < x.shape[0]:
            sums, line = out[row, first:], x[row * row_stride + down, first * col_stride + across :]
            if col_stride == 1:  # the same sum, in the form that LLVM can vectorise
                for col in range(last - first):
                    sums[col] += weight * line[col]
            else:
                for col in range(last - first):
                    sums[col] += weight * line[col * col_stride]


@njit(nogil=True, error_model="numpy")
def dense(out: Array, x: Array, window: Array, first: int, last: int, weight: Array) -> None:
    """Multiplies every weight, zero or not."""
    for f in range(first, last):
        for channel in range(weight.shape[1]):
            for row in range(weight.shape[2]):
                for col in range(weight.shape[3]):
                    add_tap(out[f], x[channel], weight[f, channel, row, col], row, col, window)


@njit(nogil=True, error_model="numpy")
def csr(
    out: Array,
    x: Array,
    window: Array,
    first: int,
    last: int,
    weight: Array,
    offset: Array,
    index: Array,
    height: int,
    width: int,
) -> None:
    """Skips the zeros, but must work out where each single weight belongs."""
    for f in range(first, last):
        for k in range(offset[f], offset[f + 1]):
            channel, tap = divmod(index[k], height * width)
            add_tap(out[f], x[channel], weight[k], tap // width, tap % width, window)


@njit(nogil=True, error_model="numpy")
def fkw(
    out: Array,
    x: Array,
    window: Array,
    first: int,
    last: int,
    weight: Array,
    offset: Array,
    index: Array,
    reorder: Array,
    stride: Array,
    patterns: Array,
) -> None:
    """Reads one index for a whole kernel, and knows its taps from the run that it lies in."""
    for stored in range(first, last):
        plane, start = out[reorder[stored]], offset[stored]
        for p, taps in enumerate(patterns):
            for k in range(start + stride[stored, p], start + stride[stored, p + 1]):
                for n, tap in enumerate(taps):
                    add_tap(plane, x[index[k]], weight[k, n], tap // 3, tap % 3, window)
