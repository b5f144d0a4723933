"""Times the chosen network beside the dense one, and makes the result's tables and notes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cocolab.compiler import Compiled
from cocolab.explore.budget.acceleration import Acceleration
from cocolab.explore.budget.choice import DENSE, Choice
from cocolab.explore.budget.judge import Judge, Loss
from cocolab.explore.budget.reasons import Reason
from cocolab.explore.budget.search import Made, Search
from cocolab.explore.budget.trials import Point
from cocolab.measure.timing import BusyError, median_ratio
from cocolab.pruning.layers import find_layers

if TYPE_CHECKING:
    import pandas as pd

_AS_GIVEN = Reason(math.nan, "Not searched")


def report(
    search: Search,
    dense: Made,
    choice: Choice,
    made: Made,
    judge: Judge | None,
    loss: Loss | None,
    *,
    rounded: Compiled | None = None,
    points: Sequence[Point] = (),
    reasons: Mapping[str, Reason] | None = None,
    notes: Sequence[str] = (),
) -> Acceleration:
    timer, doubts = search.timer, [*notes, search.timer.doubt(choice)]
    if judge and loss:
        doubts.append(judge.doubt(loss))
        if not judge.holds(loss):
            lost = f"{loss.value:.2g} ± {loss.margin:.2g}"
            doubts.append(f"The choice loses {lost}, which may be more than {judge.budget}.")
    networks = timer.network(choice, made.compiled), timer.network(DENSE, dense.compiled)
    try:
        ours, theirs = timer.race(*networks)
        time = 1.0 if made is dense else median_ratio(ours.rounds, theirs.rounds)
        dense_ms, layer_ms = theirs.median, [timer.layer_ms(each) for each in networks]
    except BusyError as error:  # the network is worth having without its times
        time, dense_ms, layer_ms = math.nan, math.nan, [{}, {}]
        doubts.append(str(error))
    own = Point(choice, time, loss.value if loss else math.nan, checked=loss is not None)
    others = [each for each in points or [Point(DENSE, 1, 0, True)] if each.choice != choice]
    return Acceleration(
        compiled=made.compiled,
        model=made.model,
        choice=choice,
        dense=dense.compiled,
        rounded=rounded,
        budget=judge.budget if judge else None,
        loss=loss,
        latency_ms=time * dense_ms,
        dense_ms=dense_ms,
        layers=_layers(search, choice, made, layer_ms, reasons or {}),
        front=_front([own, *others], dense_ms),
        notes=[each for each in doubts if each],
    )


def _layers(
    search: Search,
    choice: Choice,
    made: Made,
    layer_ms: Sequence[Mapping[str, float]],
    reasons: Mapping[str, Reason],
) -> "pd.DataFrame":
    import pandas as pd

    weights = {layer.name: layer.weight for layer in find_layers(made.model)}
    rows, table = search.space.rows_in(made.compiled), list[dict[str, Any]]()
    for layer in search.space.layers:
        name, row = layer.name, next(iter(rows[layer.name]), None)
        table.append(
            {
                "layer": name,
                "scheme": search.space.family_of(choice.recipe, layer),
                "kept": int(weights[name].count_nonzero()) / weights[name].numel(),
                "precision": row.precision if row else "",
                "kernel": row.kernel if row else "",
                "ms": layer_ms[0].get(name, math.nan),
                "dense_ms": layer_ms[1].get(name, math.nan),
                **reasons.get(name, _AS_GIVEN)._asdict(),
            }
        )
    return pd.DataFrame(table)


def _front(points: Sequence[Point], dense_ms: float) -> "pd.DataFrame":
    """The chosen point, which comes first, and those that no other beats on both counts."""
    import pandas as pd

    from cocolab.explore.study.tradeoff import pareto_front

    choices, times, losses, checked = zip(*points, strict=True)
    time, loss, is_chosen = np.array(times), np.array(losses), np.arange(len(points)) == 0
    table = pd.DataFrame(
        {
            "latency_ms": time * dense_ms,
            "speed_up": 1 / time,
            "loss": loss,
            "checked": checked,
            "chosen": is_chosen,
            "choice": choices,
        }
    )
    # An estimate never hides a point that was checked.
    among_checked = pareto_front(np.where(checked, time, np.nan), -loss)
    shown = {
        0,
        *pareto_front(time, -loss),
        *among_checked,
        *np.flatnonzero([each == DENSE for each in choices]),
    }
    return table.iloc[sorted(shown)].sort_values("speed_up", ignore_index=True)
