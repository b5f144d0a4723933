"""How much a faster network may lose, and how much one did."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cocolab.errors import InputError
from cocolab.measure.metrics import Importance, Metric, direction_of
from cocolab.support.options import is_finite_number, shown

Kind = Literal["drop", "distance", "perplexity"]
DEFAULT: dict[Kind, float] = {"drop": 1}


class Loss(NamedTuple):
    """What a network lost beside the dense one, on held-out samples."""

    value: float  # in the budget's unit
    margin: float  # its standard error
    damage: float  # in the units of `pruning/calibration/directions.py`
    agreement: float  # the share of samples given the same class; NaN without classes
    samples: int
    estimated: bool  # no labels decided it


@dataclass(frozen=True)
class Budget:
    """The most that may be lost.

    `drop` is in points of top-1, or of `metric`. A score from 0 to 1 has a hundred points, as top-1
    has. A point of any other score, or of a loss, is 1 in its own units. `distance` is the length
    of the outputs' error over their own, and `perplexity` the percentage by which that may rise.
    """

    kind: Kind
    allowed: float
    metric: Metric | None = None

    @classmethod
    def of(
        cls,
        drop: float | None = None,
        distance: float | None = None,
        perplexity: float | None = None,
        metric: Metric | None = None,
    ) -> "Budget":
        """The budget that the keywords state. With none, it is one point."""
        stated: dict[Kind, float | None] = {
            "drop": drop,
            "distance": distance,
            "perplexity": perplexity,
        }
        given = {kind: value for kind, value in stated.items() if value is not None}
        if len(given) > 1:
            raise InputError(f"Give one budget, not {' and '.join(f'{k}=' for k in given)}.")
        [(kind, allowed)] = (given or DEFAULT).items()
        if not is_finite_number(allowed) or allowed < 0:
            raise InputError(f"{kind} must be a number of 0 or more, not {shown(allowed)}.")
        if kind == "distance" and allowed >= 1:
            raise InputError(
                f"distance={allowed:g} would allow outputs that are all zero. It is a share of "
                "their length, so 5% is distance=0.05."
            )
        if metric is not None and kind != "drop":
            raise InputError(f"The budget of a metric is drop=, not {kind}=.")
        if metric is None and kind == "drop" and allowed >= 100:
            raise InputError(f"drop={allowed:g} would allow any answer: top-1 has 100 points.")
        if direction_of(metric) < 0 and drop is None:
            raise InputError("Say how far the metric may rise, in its own units, with drop=.")
        return cls(kind, float(allowed), metric)

    @property
    def importance(self) -> Importance | None:
        """What weighs the outputs' errors when damage is measured, if the metric says."""
        return getattr(self.metric, "importance", None)

    @property
    def unit(self) -> str:
        """What a loss is counted in, as words that can follow a number or label an axis."""
        if self.kind == "drop":
            return "points of top-1" if self.metric is None else "points of the metric"
        return "relative distance" if self.kind == "distance" else "percent more perplexity"

    @property
    def ruinous(self) -> float:
        """A loss past which it no longer grows with the damage, since it has an end."""
        if self.kind == "drop" and self.metric is None:
            return 25
        return 0.5 if self.kind == "distance" else math.inf

    def __str__(self) -> str:
        unit = self.unit.replace("points", "point") if self.allowed == 1 else self.unit
        return f"{self.allowed:g} {unit}"
