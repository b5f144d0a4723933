"""What a search has found, and the paper's table of it beside a baseline."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from cocolab.errors import InputError
from cocolab.explore.wootz import space
from cocolab.explore.wootz.network import Inheritance
from cocolab.explore.wootz.records import Records
from cocolab.explore.wootz.space import Block, Configuration
from cocolab.explore.wootz.workshop import Trained, Workshop

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PROBES = 3  # trials that are fine-tuned in any case, to learn what that gains
_ROUNDING = 1e-9  # so that 0.92 is no less than 0.93 - 0.01


class Trial(NamedTuple):
    configuration: Configuration
    size: float  # its weights, as a share of the dense network's
    latency_ms: float  # if the objective is "fastest"
    first_accuracy: float  # as assembled
    accuracy: float  # NaN if it was screened out, or failed
    screening_seconds: float
    seconds: float  # of fine-tuning
    error: str  # why it failed, if it did


class Search:
    """The result of `cocolab.search`. Times are core-seconds, whenever they were spent."""

    def __init__(
        self,
        shop: Workshop,
        inheritance: Inheritance,
        records: Records,
        configurations: list[Configuration],
        blocks: str | None,
        targets: Callable[[float], list[float]],
        objective: str,
    ) -> None:
        self.shop, self.inheritance, self.records = shop, inheritance, records
        self.objective, self.modules = objective, [module.name for module in shop.network.modules]
        self.dense_accuracy = shop.dense_score()
        self.thresholds = targets(self.dense_accuracy)
        if shop.metric is None and max(self.thresholds) > 1:
            raise InputError(
                f"An accuracy of {max(self.thresholds):g} is over 1. For 90%, give 0.9."
            )
        self.grammar = space.grammar_of(configurations)
        self.blocks: list[Block] = []
        if blocks == "sequitur":
            self.blocks = space.blocks_in(self.grammar)
        elif blocks == "modules":
            self.blocks = space.a_block_for_each_piece(configurations)
        # What is left whole has nothing to learn.
        self.blocks = [block for block in self.blocks if any(piece.choice for piece in block)]
        self.pretrained: dict[Block, Trained] = {}
        whole = shop.network.size(shop.network.dense)
        self._sizes = {c: shop.network.size(shop.assembled(c)) / whole for c in configurations}
        self._latencies: dict[Configuration, float] = {}
        self.configurations = sorted(configurations, key=self._sizes.__getitem__)
        self.screens = False
        self._trials: list[Trial] = []

    # For the user

    @property
    def trials(self) -> "pd.DataFrame":
        """A row for each configuration that was tried, in the objective's order."""
        import pandas as pd

        return pd.DataFrame(self._trials, columns=Trial._fields)

    def best(self, accuracy: float | None = None) -> Trial | None:
        """The first trial that reached this accuracy, or else the highest that was asked for."""
        least = max(self.thresholds) if accuracy is None else accuracy
        return next((t for t in self._tuned_for(least) if t.accuracy >= least - _ROUNDING), None)

    def model(self, accuracy: float | None = None) -> nn.Module:
        """That trial's network: a copy of the user's module, with zeros for what was removed."""
        if (best := self.best(accuracy)) is None:
            raise InputError(
                f"None of the {len(self._trials)} trials was accurate enough. See .trials, and "
                "give more steps, gentler choices or a larger drop."
            )
        blocks = self.blocks_for(best.configuration)
        if (state := self.records.weights(best.configuration, blocks)) is None:
            states = [self.pretrained[block].state for block in blocks]
            state = self.shop.trial(best.configuration, states).state
        return self.inheritance.as_module(space.pieces_of(best.configuration), state)

    def table(self, baseline: "Search | None" = None) -> "pd.DataFrame":
        """A row for each threshold. One that was never reached has no size, and all the time."""
        import pandas as pd

        rows = [self._row(threshold) for threshold in self.thresholds]
        if baseline is not None:
            for row in rows:
                other = baseline._row(row["threshold"])
                if math.isnan(other["size"]) and other["tried"] < len(baseline.configurations):
                    raise InputError("The baseline stopped early. Give it the same thresholds.")
                row |= {f"baseline_{name}": other[name] for name in list(other)[2:]}
                row["speed_up"] = (
                    math.nan if math.isnan(row["size"]) else other["seconds"] / row["seconds"]
                )
        return pd.DataFrame(rows)

    def figure(self, baseline: "Search | None" = None) -> "Figure":
        """Each trial's accuracy against its size, before and after fine-tuning."""
        from cocolab.explore.wootz.pictures import trials_figure

        return trials_figure(self, baseline)

    def blocks_figure(self) -> "Figure":
        """The grammar's commonest rules, and how many configurations use each block."""
        from cocolab.explore.wootz.pictures import blocks_figure

        return blocks_figure(self)

    def __repr__(self) -> str:
        best = self.best()
        answer = f"{best.accuracy:.4g} at {best.size:.1%} of the size" if best else "none will do"
        return f"<Search: {len(self._trials)} of {len(self.configurations)} tried, {answer}>"

    # For the search

    @property
    def is_satisfied(self) -> bool:
        return self.best() is not None

    def would_answer(self, accuracy: float) -> bool:
        unmet = (least for least in self.thresholds if self.best(least) is None)
        return any(accuracy >= least - _ROUNDING for least in unmet)

    def blocks_for(self, configuration: Configuration) -> list[Block]:
        return space.blocks_for(configuration, self.blocks)

    def order_by(self, latencies: list[float]) -> None:
        self._latencies = dict(zip(self.configurations, latencies, strict=True))
        self.configurations.sort(key=self._latencies.__getitem__)

    def floor(self, threshold: float | None = None) -> float:
        """Below this, as assembled, a network would not reach the threshold, or the lowest unmet.

        Fine-tuning is taken to gain no more than it did in the first few trials.
        """
        gains = [trial.accuracy - trial.first_accuracy for trial in self._trials[:PROBES]]
        if not self.screens or len(gains) < PROBES or any(map(math.isnan, gains)):
            return -math.inf
        if threshold is None:
            threshold = min(least for least in self.thresholds if self.best(least) is None)
        return threshold - max(0, *gains) - _ROUNDING

    def add(self, configuration: Configuration, outcome: Trained | str) -> None:
        error, trained = (outcome, Trained({}, 0.0)) if isinstance(outcome, str) else ("", outcome)
        if trained.first_score < self.floor():  # a worker, or an earlier search, may have gone on
            trained = trained._replace(score=math.nan, seconds=0.0)
        known = self._sizes[configuration], self._latencies.get(configuration, math.nan)
        scores = trained.first_score, trained.score
        seconds = trained.first_seconds * self.screens, trained.seconds
        self._trials.append(Trial(configuration, *known, *scores, *seconds, error))

    def _tuned_for(self, threshold: float) -> list[Trial]:
        """The trials that a search for this threshold alone would have fine-tuned."""
        floor, probes, rest = self.floor(threshold), self._trials[:PROBES], self._trials[PROBES:]
        return probes + [trial for trial in rest if trial.first_accuracy >= floor]

    def _row(self, threshold: float) -> dict[str, Any]:
        best, tried, tuned = self.best(threshold), self._trials, self._tuned_for(threshold)
        if best is not None:
            tried, tuned = (trials[: trials.index(best) + 1] for trials in (tried, tuned))
        seconds = [block.seconds for block in self.pretrained.values()]
        seconds += [trial.screening_seconds for trial in tried] + [trial.seconds for trial in tuned]
        return {
            "drop": round(100 * (self.dense_accuracy - threshold), 6),
            "threshold": threshold,
            "tried": len(tried),
            "tuned": len(tuned),
            "seconds": sum(seconds),
            "size": best.size if best else math.nan,
            "accuracy": best.accuracy if best else math.nan,
            **({"latency_ms": best.latency_ms if best else math.nan} if self._latencies else {}),
        }
