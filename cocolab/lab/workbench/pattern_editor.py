"""3x3 grids of cells to click, one for each pattern."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cocolab.lab.page import Showing, close_tree
from cocolab.storage.patterns import Pattern, PatternSet

MOST_SHOWN = 16
_NEW: Pattern = (1, 3, 4, 5)


class PatternEditor(widgets.VBox):
    """Shows the set in use. Any edit reports the whole set, as masks."""

    def __init__(self, edited: Callable[[list[list[int]]], None]) -> None:
        self._edited, self._patterns, self._showing = edited, list[Pattern](), Showing()
        self.cells = [[self._cell(n, tap) for tap in range(9)] for n in range(MOST_SHOWN)]
        self._grids = [widgets.GridBox(cells).add_class("coco-pattern") for cells in self.cells]
        self._row = widgets.HBox().add_class("coco-patterns")
        self.add, self.remove = (
            widgets.Button(description=d) for d in ("Add one", "Remove the last")
        )
        self.add.on_click(lambda _: self._report([*self._patterns, self._unused()]))
        self.remove.on_click(lambda _: self._report(self._patterns[:-1]))
        super().__init__([self._row, widgets.HBox([self.add, self.remove]).add_class("coco-row")])

    def show(self, patterns: PatternSet) -> None:
        self._patterns = list(patterns)
        with self._showing:
            for cells, pattern in zip(self.cells, patterns, strict=False):
                for tap, cell in enumerate(cells):
                    cell.value = tap in pattern
        self._row.children = self._grids[: len(patterns)]
        self.add.disabled, self.remove.disabled = len(patterns) >= MOST_SHOWN, len(patterns) <= 1

    def close(self) -> None:
        for grid in getattr(self, "_grids", ()):  # those not on show are in no tree of widgets
            close_tree(grid)
        super().close()

    def _cell(self, number: int, tap: int) -> widgets.ToggleButton:
        def toggled(_: Any) -> None:
            if not self._showing.now and number < len(self._patterns):
                patterns = list(self._patterns)
                patterns[number] = tuple(sorted(set(patterns[number]) ^ {tap}))
                self._report(patterns)

        cell = widgets.ToggleButton(tooltip=f"Pattern {number + 1}, tap {tap}")
        cell.observe(toggled, "value")
        return cell

    def _unused(self) -> Pattern:
        """A new pattern of the set's size that differs from the others."""
        size = len(self._patterns[0] if self._patterns else _NEW)
        every = (tuple(tap for tap in range(9) if bits >> tap & 1) for bits in range(512))
        fresh = [taps for taps in every if len(taps) == size and taps not in self._patterns]
        return min(fresh, key=lambda taps: 4 not in taps, default=_NEW)

    def _report(self, patterns: list[Pattern]) -> None:
        self.show(tuple(patterns))
        self._edited([[int(tap in pattern) for tap in range(9)] for pattern in patterns])
