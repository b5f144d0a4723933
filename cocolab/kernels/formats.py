"""The storage formats that have kernels: one row each, with what the cost models assume of it."""

import math
from typing import NamedTuple

from cocolab.storage import Blocks, Csr, Dense, Fkw


class FormatCosts(NamedTuple):
    # To choose a format: its time for each stored weight, where a dense layer's is 1.
    convolution: float
    int8_convolution: float
    linear: float
    # To choose a method and a schedule, in the unit of `Method.cost`:
    density: float  # the share of a layer's weights that it usually stores
    unroll: int  # entries for each turn of the innermost loop


FORMAT_COSTS = {
    Dense.kind: FormatCosts(1.0, 1.0, linear=1.0, density=1, unroll=4),
    Fkw.kind: FormatCosts(1.25, 1.25, linear=math.inf, density=1 / 8, unroll=1),
    Blocks.kind: FormatCosts(1.2, 1.05, linear=1.6, density=1 / 4, unroll=2),
    Csr.kind: FormatCosts(1.7, 1.7, linear=5.0, density=1 / 8, unroll=1),
}
