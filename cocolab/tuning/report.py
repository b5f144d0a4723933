"""What a search tried, and what it found."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from cocolab.kernels.layer import Schedule


class Trial(NamedTuple):
    at: float  # seconds into the search
    schedule: Schedule
    ratio: float | None  # its time over the default's; None if its answer was wrong
    best: float  # the ratio of the best schedule so far


@dataclass(frozen=True)
class Outcome:
    """For layers that are alike. The times are for all of them, inside the network."""

    layers: tuple[str, ...]
    default: Schedule
    kept: Schedule
    default_ms: float
    kept_ms: float
    trials: tuple[Trial, ...]

    @property
    def change(self) -> str:
        usual, kept = dataclasses.asdict(self.default), dataclasses.asdict(self.kept)
        changed = [f"{gene}={value}" for gene, value in kept.items() if value != usual[gene]]
        return " ".join(changed) or "the default"


@dataclass(frozen=True)
class Report:
    """The times are for the network's generated code, from interleaved runs."""

    outcomes: tuple[Outcome, ...] = ()
    default_ms: float = 0.0
    kept_ms: float = 0.0
    seconds: float = 0.0

    @property
    def trials(self) -> int:
        return sum(len(outcome.trials) for outcome in self.outcomes)

    def curve(self) -> list[tuple[float, float]]:
        """Seconds into the search, and the network's milliseconds if its best so far were kept."""
        changes = []
        for outcome in self.outcomes:
            before = 1.0
            for trial in outcome.trials:
                changes.append((trial.at, (trial.best - before) * outcome.default_ms))
                before = trial.best
        points = [(0.0, self.default_ms)]
        for at, change in sorted(changes):
            points.append((at, points[-1][1] + change))
        return points

    def table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        """Headings, and a row of text for each outcome."""
        rows: list[tuple[str, ...]] = [
            (
                each.layers[0] + f" and {len(each.layers) - 1} alike" * (len(each.layers) > 1),
                each.change,
                str(len(each.trials)),
                f"{each.default_ms:.3f}",
                f"{each.kept_ms:.3f}",
            )
            for each in self.outcomes
        ]
        return ("Layer", "Kept", "Trials", "Default ms", "Kept ms"), rows

    def __str__(self) -> str:
        if not self.outcomes:
            return "Nothing was searched: each convolution has a record, or none has a schedule."
        better = sum(outcome.kept != outcome.default for outcome in self.outcomes)
        return (
            f"{self.trials} trials in {self.seconds:.1f} s found better schedules for {better} of "
            f"{len(self.outcomes)} distinct layers: {self.default_ms:.3g} ms became "
            f"{self.kept_ms:.3g} ms."
        )
