"""The accuracy-latency plot."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Colours that read on white and on black, and apart for the colour-blind.
BLUE, ORANGE, GREY, GREEN = "#2f81d6", "#e8820c", "#8b949e", "#1fa187"
# A page swaps this for its own text colour, so that one drawing suits a light and a dark theme.
INK = "#212122"
MOST_LABELS = 12


class Baseline(NamedTuple):
    name: str
    latency_ms: float
    quality: float


def new_figure(width: float, height: float, columns: int = 1, **grid: Any) -> tuple[Figure, Any]:
    """A bare figure, which pyplot never sees and so never keeps."""
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = figure.subplots(1, columns, **grid)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=8.5)
        axes.set_axisbelow(True)
    return figure, panels


def name_axes(axes: Axes, x: str = "", y: str = "", title: str = "") -> None:
    text: dict[str, Any] = {"color": INK, "fontsize": 9, "parse_math": False}
    axes.set_xlabel(x, **text)
    axes.set_ylabel(y, **text)
    axes.set_title(title, loc="left", **text)


def add_legend(axes: Axes, **place: Any) -> None:
    axes.legend(frameon=False, fontsize=8.5, labelcolor=INK, **place)


def pareto_front(latency: np.ndarray, goodness: np.ndarray) -> list[int]:
    """The points that no other beats on both counts, fastest first."""
    front: list[int] = []
    for point in np.lexsort((-goodness, latency)).tolist():
        if not np.isnan(goodness[point]) and (not front or goodness[point] > goodness[front[-1]]):
            front.append(point)
    return front


def tradeoff_figure(
    results: Any,
    *,
    labels: Sequence[str],
    title: str = "",
    baselines: Sequence[Baseline] = (),
    current: int | None = None,
    size: tuple[float, float] = (5.5, 3.6),
) -> Figure:
    """Bars are the 95% interval of accuracy and the interquartile range of latency."""
    figure, axes = new_figure(*size)
    heading, column = results.quality()
    x, y = results["latency_ms"].to_numpy(float), column.to_numpy(float)
    front = pareto_front(x, -y if results["measure"].iloc[0] == "none" else y)
    low, high = (100 * results[f"accuracy_{end}"].to_numpy(float) for end in ("low", "high"))
    reach = np.nan_to_num([y - low, high - y]).clip(0)
    spread = results["latency_spread_ms"].to_numpy(float) / 2
    axes.errorbar(x, y, reach, spread, fmt="o", color=GREY, markersize=4, elinewidth=0.7, alpha=0.8)
    line = {"drawstyle": "steps-post", "markersize": 5, "linewidth": 1.4, "zorder": 3}
    axes.plot(x[front], y[front], "o-", color=BLUE, label="Pareto front", **line)
    for baseline, marker in zip(baselines, "Ds", strict=False):
        axes.plot(*baseline[1:], marker, color=GREEN, markersize=6, label=baseline.name)
    if current is not None:
        ring = {"markersize": 12, "markerfacecolor": "none", "markeredgewidth": 2, "zorder": 4}
        axes.plot(x[current], y[current], "o", color=ORANGE, label="This setting", **ring)
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.grid(color=GREY, alpha=0.2)
    _label_points(axes, x, y, labels, range(len(x)) if len(x) <= MOST_LABELS else front)
    name_axes(axes, "Latency at batch 1 (ms)", heading, textwrap.fill(title, 80))
    add_legend(axes, loc="upper right" if results["measure"].iloc[0] == "none" else "lower right")
    return figure


def _label_points(
    axes: Axes, x: np.ndarray, y: np.ndarray, labels: Sequence[str], points: Sequence[int]
) -> None:
    """Beside each point, on the side with more room, and a line lower where it would collide."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    width, height = (
        np.array(axes.figure.bbox.size) * 72 / axes.figure.dpi * 0.82
    )  # in points, roughly
    taken: list[tuple[float, float, float]] = []
    for point in sorted(points, key=lambda point: -y[point]):
        text = textwrap.shorten(labels[point], 60, placeholder="...") or labels[point][:60]
        across = (x[point] - left) / (right - left) * width
        up, length, rise = (y[point] - bottom) / (top - bottom) * height, 4.6 * len(text), 5
        shift = 7 if across + 7 + length < width else -7 - length
        start, end = across + shift, across + shift + length
        while any(start < b and a < end and abs(up + rise - level) < 9 for a, b, level in taken):
            rise -= 9
        taken.append((start, end, up + rise))
        style: dict[str, Any] = {"color": INK, "fontsize": 8, "parse_math": False, "va": "center"}
        place = (7, rise) if shift > 0 else (-7, rise)
        side = "left" if shift > 0 else "right"
        axes.annotate(
            text, (x[point], y[point]), place, textcoords="offset points", ha=side, **style
        )
