"""The storage formats that have kernels: one row each, with what the cost models assume of it."""

import math
from typing import NamedTuple

from cocolab.storage import Blocks, Csr, Dense, Fkw


class FormatCosts(NamedTuple):
    # To choose a format: the time for each stored weight, beside a dense kernel's.
    convolution: float
    linear: float
    # To choose a schedule:
    multiply_add: float  # the time for each stored weight, and each vector of outputs
    density: float  # the share of a layer's weights that it usually stores
    unroll: int  # entries for each turn of the innermost loop


FORMAT_COSTS = {
    Dense.kind: FormatCosts(convolution=1.0, linear=1.0, multiply_add=1.15, density=1, unroll=4),
    Fkw.kind: FormatCosts(1.25, math.inf, 1.35, 1 / 8, 1),
    Blocks.kind: FormatCosts(1.2, 1.6, 1.35, 1 / 4, 2),
    Csr.kind: FormatCosts(1.7, 5.0, 1.6, 1 / 8, 1),
}
