"""The layerwise representation: all that the code generator is told about one layer."""

import dataclasses
import json
from dataclasses import dataclass

import yaml

from cocolab.graph.node import Shape
from cocolab.graph.windows import Pair, Window
from cocolab.kernels.codes import Coding
from cocolab.kernels.dot_product import Dot
from cocolab.kernels.formats import FORMAT_COSTS, FormatCosts
from cocolab.kernels.kernel import USUAL_CHUNKS
from cocolab.storage import Dense
from cocolab.storage.choice import FORMATS
from cocolab.storage.integers import Levels
from cocolab.storage.patterns import PatternSet


@dataclass(frozen=True)
class Schedule:
    """How a convolution is computed. Every schedule gives the same answer, up to rounding."""

    rows: int  # The register tile: this many rows and columns of vectors...
    cols: int
    filters: int  # ...for each of this many filters.
    channels: int  # Channels packed into the first-level cache at a time.
    live_taps: int  # Taps whose weights are in registers together, and so can share loads.
    reorder: bool = True
    pool: bool = False  # Whether a 2x2 pool is taken in registers.
    method: str = "direct"  # A name in `methods.METHODS`.
    packed: bool = True  # Whether the input is copied to a patch, or read in place (1x1 only).
    unroll: int = 1  # Entries for each turn of the innermost loop.
    filter_blocks: int = 1  # The filters are cut into at least this many runs, for the cache.
    filters_first: bool = False  # The loop order: whether a run of filters meets all tiles in turn.
    chunks: int = USUAL_CHUNKS  # For each thread, at most.


@dataclass(frozen=True)
class Layer:
    """One convolution. It prints as YAML."""

    name: str
    storage: str
    weight: Shape
    input: Shape
    windows: tuple[Window, Window]
    patterns: PatternSet
    kept: int  # weights that are stored, and so multiplied
    residual: bool
    clamp: tuple[float, float] | None
    pool: bool
    target: str
    tile: Pair  # of the result, for each lane
    schedule: Schedule | None = None  # the plain kernels have none
    groups: int = 1
    dot: Dot | None = None  # A layer that runs in int8 has its instruction...
    levels: Levels | None = None  # ...and what its input is rounded to,
    sum_bits: int = 0  # ...and how many bits its sums may come to.
    square: int = 0  # The side of a square of outputs, if its weight is Winograd's U.
    rounding: Levels | None = None  # What its sums are rounded to, before the residual is added.

    @property
    def costs(self) -> FormatCosts:
        return FORMAT_COSTS[self.storage]

    @property
    def coding(self) -> Coding:
        """How an int8 layer wants its input."""
        assert self.dot is not None and self.levels is not None
        return Coding.of(self.dot, self.levels, self.weight, self.groups)

    @property
    def is_dense(self) -> bool:
        return self.storage == Dense.kind

    @property
    def entry_taps(self) -> int:
        """How many taps one stored entry has weights for."""
        return len(self.patterns[0]) if self.patterns else 1

    @property
    def entry_filters(self) -> int:
        """How many filters one stored entry has weights for."""
        return FORMATS[self.storage].height

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight[1] == 1

    @property
    def is_flat(self) -> bool:
        """Whether each output reads only its own pixel, so that a tile is just a run of vectors."""
        return self.windows == (Window(), Window()) and not self.pool

    @property
    def walked(self) -> Pair:
        """The tile, as register tiles are cut from it."""
        return (1, self.tile[0] * self.tile[1]) if self.is_flat else self.tile

    def __str__(self) -> str:
        fields = json.loads(json.dumps(dataclasses.asdict(self)))  # YAML has lists but no tuples
        if self.dot is None:
            del fields["dot"], fields["levels"], fields["sum_bits"]
        elif self.levels and not self.levels.gains:
            del fields["levels"]["gains"]
        if not self.square:
            del fields["square"]
        if not self.rounding:
            del fields["rounding"]
        return yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=100)
