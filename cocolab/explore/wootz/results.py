"""What a search has found, and the paper's table of it beside a baseline."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from cocolab.errors import InputError
from cocolab.explore.wootz.sequitur import Grammar
from cocolab.explore.wootz.space import Configuration
from cocolab.explore.wootz.trials import Trial, TrialLog

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Search:
    """The result of `cocolab.search`. Times are core-seconds, whenever they were spent."""

    modules: list[str]
    dense_accuracy: float
    _log: TrialLog
    _grammar: Grammar
    _trained: Callable[[Configuration], nn.Module]
    _is_top_1: bool

    @property
    def thresholds(self) -> list[float]:
        """The accuracies that were asked for, in the order of `drop` or `accuracy`."""
        return list(self._log.thresholds)

    @property
    def configurations(self) -> list[Configuration]:
        """Every configuration, in the objective's order."""
        return list(self._log.configurations)

    @property
    def trials(self) -> "pd.DataFrame":
        """A row for each configuration that was tried, in the objective's order."""
        import pandas as pd

        return pd.DataFrame(self._log.trials, columns=Trial._fields)

    @property
    def blocks(self) -> "pd.DataFrame":
        """A row for each block: its (module, choice) pairs, its uses, and its pre-training."""
        import pandas as pd

        uses = self._log.block_uses()
        rows = [(block, uses[block], self._log.pretrained[block].seconds) for block in uses]
        return pd.DataFrame(rows, columns=["block", "uses", "seconds"])

    def best(self, accuracy: float | None = None) -> Trial | None:
        """The first trial that reached this accuracy, or else the strictest that was asked for."""
        strictest = max(self.thresholds, key=self._log.merit)
        return self._log.best(strictest if accuracy is None else accuracy)

    def model(self, accuracy: float | None = None) -> nn.Module:
        """The best trial's network: a copy of the user's module, with zeros for what went."""
        if (best := self.best(accuracy)) is not None:
            return self._trained(best.configuration)
        tried, errors = len(self._log.trials), self._log.errors
        if len(errors) == tried:
            raise InputError(f"Every trial failed. The first: {errors[0]}")
        raise InputError(
            f"None of the {tried} trials was accurate enough. Give more steps, gentler choices or "
            "a larger drop."
        )

    def table(self, baseline: "Search | None" = None) -> "pd.DataFrame":
        """A row for each threshold. One that was never reached has no size, and all the time."""
        import pandas as pd

        rows = []
        for threshold in self.thresholds:
            row = {"drop": round(100 * self._log.merit(self.dense_accuracy - threshold), 6)}
            row |= {"threshold": threshold, **self._log.summary(threshold)}
            if baseline is not None:
                other = self._comparable(baseline, threshold).summary(threshold)
                row |= {f"baseline_{name}": value for name, value in other.items()}
                is_met = not math.isnan(row["size"])
                row["speed_up"] = other["seconds"] / row["seconds"] if is_met else math.nan
            rows.append(row)
        return pd.DataFrame(rows)

    def figure(self, baseline: "Search | None" = None) -> "Figure":
        """Each trial's accuracy against its size, before and after fine-tuning."""
        from cocolab.explore.wootz.figures import trials_figure

        other = None if baseline is None else self._comparable(baseline)
        return trials_figure(self._log, other, self.dense_accuracy, is_top_1=self._is_top_1)

    def blocks_figure(self) -> "Figure":
        """The grammar's commonest rules, and how many configurations use each block."""
        from cocolab.explore.wootz.figures import blocks_figure

        return blocks_figure(self._log, self.modules, self._grammar)

    def __repr__(self) -> str:
        best, tried = self.best(), len(self._log.trials)
        answer = f"{best.accuracy:.4g} at {best.size:.1%} of the size" if best else "none will do"
        return f"<Search: {tried} of {len(self.configurations)} tried, {answer}>"

    def _comparable(self, baseline: "Search", threshold: float | None = None) -> TrialLog:
        """The baseline's log, if it can fairly be compared with this one."""
        if not isinstance(baseline, Search):
            raise InputError(f"baseline must be another search's result, not {baseline!r:.60}.")
        tasks = [
            (each.dense_accuracy, log.direction, log.is_timed, set(log.configurations))
            for each, log in ((self, self._log), (baseline, baseline._log))
        ]
        if tasks[0] != tasks[1]:
            raise InputError(
                "The baseline searched for something else. Give it the same network, validation "
                "data, metric, objective, configurations and seed."
            )
        if threshold is not None and not baseline._log.has_settled(threshold):
            raise InputError("The baseline stopped early. Give it the same thresholds.")
        return baseline._log
