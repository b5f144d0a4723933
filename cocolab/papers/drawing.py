"""Figures that several results share."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cocolab.papers.result import Findings
from cocolab.papers.verdicts import Line
from cocolab.support.plotting import GREY, add_legend, name_axes, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def side_by_side(lines: Sequence[Line], axis: str, title: str) -> "Figure":
    """A bar for the published figure and one for ours, for lines that share a unit."""
    figure, axes = new_figure(7, 1.5 + 0.45 * len(lines))
    theirs = [line.published.value if line.published else np.nan for line in lines]
    ours = [np.nan if line.ours is None else line.ours for line in lines]
    rows, both = np.arange(len(lines)), not np.isnan(theirs).all()
    if both:
        axes.barh(rows - 0.19, theirs, 0.36, color=GREY, label="published, on its own set-up")
    margins = [line.margin or np.nan for line in lines]
    axes.barh(rows + 0.19 * both, ours, 0.36, xerr=margins, color="C0", label="ours")
    for row in rows[np.isnan(ours)]:
        axes.text(0, row + 0.19 * both, " not measured", va="center", fontsize=8, color="C0")
    axes.set_yticks(rows, [textwrap.fill(line.what, 36) for line in lines])
    axes.set_ylim(len(lines) - 0.4, -0.6)
    name_axes(axes, axis, "", title)
    add_legend(axes, loc="best")
    return figure


def grouped_bars(axes: Any, groups: Sequence[str], series: Mapping[str, Sequence[float]]) -> None:
    """In each group, one upright bar for each of the series."""
    places, width = np.arange(len(groups)), 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        axes.bar(places - 0.4 + (number + 0.5) * width, values, width * 0.92, label=label)
    axes.set_xticks(places, groups)


def title_of(findings: Findings, width: int = 85) -> str:
    """Our set-up, or else why there is none."""
    first = findings.lines[0]
    return textwrap.fill(first.setup or f"Not measured: {first.reason}", width)
