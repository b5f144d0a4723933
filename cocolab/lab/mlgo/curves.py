"""`LearningCurves`: the results of training on held-out modules, drawn as they come."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING

import ipywidgets as widgets
from matplotlib.ticker import FuncFormatter, MaxNLocator

from cocolab.lab.page import close_tree, drawing, stylesheet, take_over_cell, text
from cocolab.support.plotting import BLUE, GREEN, GREY, ORANGE, add_legend, name_axes, new_figure

if TYPE_CHECKING:
    from cocolab.mlgo.training import TrainingResult


class LearningCurves(widgets.VBox):
    """A live plot of training. Give `curves.of(name)` to `mlgo.train` as its `report`."""

    def __init__(self) -> None:
        self._points: dict[str, dict[int, float]] = {}
        self._plot = widgets.HTML(text("No round has been validated yet.", "coco-hint"))
        super().__init__([stylesheet(), self._plot])
        self.add_class("coco")
        take_over_cell(self)

    def of(self, name: str) -> Callable[["TrainingResult"], None]:
        def report(training: "TrainingResult") -> None:
            rounds = zip(training.history["round"], training.history["change"], strict=True)
            self._points[name] = {number: x for number, x in rounds if math.isfinite(x)}
            if any(self._points.values()):
                self._draw()

        return report

    def close(self) -> None:
        for child in getattr(self, "children", ()):
            close_tree(child)
        super().close()

    def _draw(self) -> None:
        figure, axes = new_figure(7, 2.8)
        axes.axhline(0, color=GREY, linestyle="--", linewidth=1, label="LLVM's heuristic")
        for (name, points), colour in zip(self._points.items(), cycle((BLUE, ORANGE, GREEN))):
            label = str(name).replace("$", r"\$")
            axes.plot(list(points), list(points.values()), "o-", color=colour, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:z.3g}%"))
        name_axes(axes, "round", "cost against LLVM's", "On held-out modules. Lower is better")
        add_legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
        self._plot.value = drawing(figure)
