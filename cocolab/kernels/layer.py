"""The layerwise representation: all that the code generator is told about one layer."""

import dataclasses
import json
from dataclasses import dataclass

import yaml

from cocolab.graph.node import Shape
from cocolab.graph.windows import Pair, Window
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

    def __str__(self) -> str:
        fields = json.loads(json.dumps(dataclasses.asdict(self)))  # YAML has lists but no tuples
        return yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=100)
