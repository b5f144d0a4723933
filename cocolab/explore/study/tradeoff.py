"""The accuracy-latency plot."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cocolab.support.plotting import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    add_legend,
    name_axes,
    new_figure,
)
from cocolab.support.text import TOO_BUSY

_MARKERS = "osD^vP<>X*hp"
MOST_LABELS = len(_MARKERS)


class Baseline(NamedTuple):
    name: str
    latency_ms: float
    quality: float


def pareto_front(latency: np.ndarray, goodness: np.ndarray) -> list[int]:
    """The points that no other beats on both counts, fastest first."""
    front: list[int] = []
    for point in np.lexsort((-goodness, latency)).tolist():
        is_known = not np.isnan([latency[point], goodness[point]]).any()
        if is_known and (not front or goodness[point] > goodness[front[-1]]):
            front.append(point)
    return front


def tradeoff_figure(
    results: Any,
    *,
    labels: Sequence[str] | None = None,
    title: str = "",
    baselines: Sequence[Baseline] = (),
    current: int | None = None,
    size: tuple[float, float] = (5.5, 4),
) -> Figure:
    """Plot accuracy against latency, with bars for its 95% interval and interquartile range.

    Without labels, points show their row numbers. Those that other software timed are hollow,
    and have no part in the front.
    """
    figure, axes = new_figure(*size)
    heading, column = results.quality()
    x, y = results["latency_ms"].to_numpy(float), column.to_numpy(float)
    other, timed = np.array(results.from_other_software()), ~np.isnan(x)
    front = pareto_front(np.where(other, np.nan, x), -y if results.lower_is_better() else y)
    low, high = (100 * results[f"accuracy_{end}"].to_numpy(float) for end in ("low", "high"))
    reach = np.nan_to_num([y - low, high - y]).clip(0)
    spread = results["latency_spread_ms"].to_numpy(float) / 2
    bars: dict[str, Any] = {"fmt": "o", "color": GREY, "markersize": 4, "elinewidth": 0.7}
    own, old = timed & ~other, timed & other
    axes.errorbar(x[own], y[own], reach[:, own], spread[own], alpha=0.8, **bars)
    if old.any():
        axes.plot(x[old], y[old], "o", color=GREY, fillstyle="none", label="Other software")
    line = {"drawstyle": "steps-post", "markersize": 5, "linewidth": 1.4, "zorder": 3}
    axes.plot(x[front], y[front], "o-", color=BLUE, label="Pareto front", **line)
    for baseline, marker in zip(baselines, "Ds", strict=False):
        axes.plot(*baseline[1:], marker, color=GREEN, markersize=6, label=baseline.name)
    if current is not None:
        ring = {"markersize": 12, "markerfacecolor": "none", "markeredgewidth": 2, "zorder": 4}
        axes.plot(x[current], y[current], "o", color=ORANGE, label="This setting", **ring)
    if results["measure"].iloc[0] == "perplexity":
        _use_log_scale_if_wide(axes, [*y, *(baseline.quality for baseline in baselines)])
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.grid(color=GREY, alpha=0.2)
    missing = "" if timed.all() else f". Not shown: {sum(~timed)} {TOO_BUSY}"
    name_axes(axes, f"Latency at batch 1 (ms){missing}", heading, textwrap.fill(title, 80))
    add_legend(axes, loc="upper right" if results.lower_is_better() else "lower right")
    marked = (
        np.flatnonzero(timed).tolist()
        if len(x) <= MOST_LABELS
        else front[:: math.ceil(len(front) / MOST_LABELS) or 1]
    )
    if labels is None:
        for point in marked:
            style: dict[str, Any] = {"color": INK, "fontsize": 8, "textcoords": "offset points"}
            axes.annotate(str(point), (x[point], y[point]), (-6, 6), ha="right", **style)
    else:
        _name_points(figure, axes, [(x[n], y[n], labels[n], other[n]) for n in marked])
    return figure


def _use_log_scale_if_wide(axes: Axes, values: Sequence[float]) -> None:
    """Use a log scale where one ruined network's perplexity would flatten all the others."""
    if max(values) > 20 * min(values):
        axes.set_yscale("log")
        # matplotlib's own labels would use its parser of math text, which threads share.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")


def _name_points(figure: Figure, axes: Axes, points: list[tuple[float, float, str, bool]]) -> None:
    """Give each point a marker, and a key below. Names beside the points would overlap."""
    markers = []
    for number, ((x, y, _, is_hollow), marker) in enumerate(zip(points, _MARKERS, strict=False)):
        face = "white" if is_hollow else None
        markers += axes.plot(x, y, marker, color=f"C{number}", mfc=face, markersize=7, zorder=5)
    names = [textwrap.fill(name, 80, max_lines=2) for _, _, name, _ in points]
    columns = max(1, min(4, 90 // (8 + max(map(len, names), default=0))))
    key = figure.legend(
        markers, [""] * len(names), loc="outside lower center", ncols=columns, frameon=False
    )
    for entry, name in zip(key.get_texts(), names, strict=True):
        entry.set(text=name, parse_math=False, fontsize=8.5, color=INK)
