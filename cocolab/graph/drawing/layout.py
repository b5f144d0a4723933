"""Where boxes and arrows go: Sugiyama's layered layout, from the top down.

Boxes lie in rows. An arrow that passes a row gets a lane of its own in it, and bends only between
rows, so it cannot run through a box.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

GAP, LEAST_ROW_GAP, MOST_ROW_GAP = 14, 20, 56
_SWEEPS, _RELAXATIONS = 8, 24


class Arrow(NamedTuple):
    source: str
    target: str
    port: float = 0  # where it should arrive, from -0.5 at the target's left to 0.5 at its right


@dataclass(eq=False)
class Cell:
    """A box, or a lane, which has no size. `x` is its middle, and `y` that of its row."""

    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    row_height: float = 0
    place: int = 0  # in its row
    above: list[tuple["Cell", float]] = field(default_factory=list)  # each with its port
    below: list[tuple["Cell", float]] = field(default_factory=list)


Rows = list[list[Cell]]


class Layout:
    """The places of a drawing's boxes and arrows.

    `sizes` has each box's width and height, and lists an arrow's source before its target.
    """

    def __init__(self, sizes: Mapping[str, tuple[float, float]], arrows: Sequence[Arrow]) -> None:
        self.boxes = {name: Cell(*size) for name, size in sizes.items()}
        self._row_of = _row_numbers(list(sizes), arrows)
        self._lanes: dict[str, list[Cell]] = defaultdict(list)
        rows: Rows = [[] for _ in range(max(self._row_of.values(), default=-1) + 1)]
        for name, box in self.boxes.items():
            rows[self._row_of[name]].append(box)
        for arrow in arrows:
            self._connect(arrow, rows)
        rows = _untangled(rows)
        self.width, self.height = _place_across(rows), _place_down(rows)

    def route(self, arrow: Arrow) -> list[Cell]:
        """The source's box, the lanes on the way, and the target's box."""
        passed = self._row_of[arrow.target] - self._row_of[arrow.source] - 1
        lanes = self._lanes[arrow.source][:passed]
        return [self.boxes[arrow.source], *lanes, self.boxes[arrow.target]]

    def _connect(self, arrow: Arrow, rows: Rows) -> None:
        """Link the cells along each arrow.

        All arrows from one box share its lanes, and branch off where they are needed.
        """
        lanes, first = self._lanes[arrow.source], self._row_of[arrow.source] + 1
        for row in rows[first + len(lanes) : self._row_of[arrow.target]]:
            row.append(Cell())
            _link(lanes[-1] if lanes else self.boxes[arrow.source], row[-1], 0)
            lanes.append(row[-1])
        *_, last, target = self.route(arrow)
        _link(last, target, arrow.port)


def _link(upper: Cell, lower: Cell, port: float) -> None:
    upper.below.append((lower, port))
    lower.above.append((upper, port))


def _row_numbers(names: list[str], arrows: Sequence[Arrow]) -> dict[str, int]:
    """Give each box a row.

    As high as its sources allow, and then lower if that makes arrows no longer in all.
    """
    sources, targets = defaultdict(list), defaultdict(list)
    for arrow in arrows:
        sources[arrow.target].append(arrow.source)
        targets[arrow.source].append(arrow.target)
    row: dict[str, int] = {}
    follows: set[str] = set()  # those that move along with their only target, at no cost
    for name in names:
        row[name] = max((row[source] + 1 for source in sources[name]), default=0)
        if len(set(targets[name])) == 1 and follows.issuperset(sources[name]):
            follows.add(name)
    for name in reversed(names):
        if targets[name] and len(set(sources[name]) - follows) <= 1:
            row[name] = min(row[target] for target in targets[name]) - 1
    return row


def _untangled(rows: Rows) -> Rows:
    """Sort each row by where its neighbours are, up and down in turn, and keep the best."""
    attempts = [_numbered(rows)]
    crossings = [_crossings(rows)]
    while crossings[-1] and len(attempts) <= _SWEEPS:
        rows, downwards = [list(row) for row in rows], len(attempts) % 2 == 0
        for row in rows if downwards else reversed(rows):
            row.sort(key=_mean_place_above if downwards else _mean_place_below)
            _numbered([row])
        attempts.append(rows)
        crossings.append(_crossings(rows))
    return _numbered(attempts[crossings.index(min(crossings))])


def _mean_place_above(cell: Cell) -> float:
    return fmean([upper.place for upper, _ in cell.above] or [cell.place])


def _mean_place_below(cell: Cell) -> float:
    return fmean([lower.place + port for lower, port in cell.below] or [cell.place])


def _numbered(rows: Rows) -> Rows:
    for row in rows:
        for place, cell in enumerate(row):
            cell.place = place
    return rows


def _crossings(rows: Rows) -> int:
    count = 0
    for row in rows:
        ends: list[float] = []
        for cell in row:
            for end in sorted(lower.place + port for lower, port in cell.below):
                count += len(ends) - bisect_right(ends, end)
                insort(ends, end)
    return count


def _straight_links(row: list[Cell]) -> Iterator[tuple[Cell, Cell]]:
    """Links from this row to keep upright, none crossing another: lanes first, then chains."""

    def middle(links: list[tuple[Cell, float]]) -> Cell | None:
        cells = {cell for cell, _ in links}
        chosen = sorted({cell for cell in cells if cell.width} or cells, key=lambda c: c.place)
        return chosen[len(chosen) // 2] if len(chosen) % 2 else None

    lanes = [(a, b) for a in row for b, _ in a.below if not a.width and not b.width]
    chains = [(a, b) for a in row if (b := middle(a.below)) and middle(b.above) is a]
    kept: list[tuple[Cell, Cell]] = []
    for upper, lower in lanes + chains:
        if all((upper.place - a.place) * (lower.place - b.place) > 0 for a, b in kept):
            kept.append((upper, lower))
            yield upper, lower


def _place_across(rows: Rows) -> float:
    """Set each cell's `x`, and return the width.

    Straight links make columns, which drift towards their neighbours. Gives the width.
    """
    cells = [cell for row in rows for cell in row]
    head = {cell: cell for cell in cells}  # the top of a cell's column stands for all of it
    for row in rows:
        for upper, lower in _straight_links(row):
            head[lower] = head[upper]
    left_of: dict[Cell, dict[Cell, float]] = {column: {} for column in head.values()}
    for a, b in (pair for row in rows for pair in pairwise(row)):
        room = (a.width + b.width) / 2 + GAP
        left_of[head[b]][head[a]] = max(room, left_of[head[b]].get(head[a], 0))
    pulls = defaultdict(list)
    for upper, lower in ((head[cell], head[end]) for cell in cells for end, _ in cell.below):
        pulls[upper].append(lower)
        pulls[lower].append(upper)

    columns = list(TopologicalSorter(left_of).static_order())
    x = dict.fromkeys(columns, 0.0)
    for _ in range(_RELAXATIONS):
        for column in columns:
            x[column] = fmean([x[c] for c in pulls[column] if c is not column] or [x[column]])
        x = _pushed_apart(x, left_of)
    left = min((x[head[cell]] - cell.width / 2 for cell in cells), default=0)
    for cell in cells:
        cell.x = x[head[cell]] - left
    return max((cell.x + cell.width / 2 for cell in cells), default=0)


def _pushed_apart(
    x: dict[Cell, float], left_of: Mapping[Cell, Mapping[Cell, float]]
) -> dict[Cell, float]:
    """Move the columns apart until none overlap.

    Pushing to the right leaves enough room, as does pushing to the left, and so their mean.
    """
    rightwards, leftwards = dict(x), dict(x)
    for column in x:
        for other, room in left_of[column].items():
            rightwards[column] = max(rightwards[column], rightwards[other] + room)
    for column in reversed(x):
        for other, room in left_of[column].items():
            leftwards[other] = min(leftwards[other], leftwards[column] - room)
    return {column: (rightwards[column] + leftwards[column]) / 2 for column in x}


def _place_down(rows: Rows) -> float:
    """Set each cell's `y`, and return the height.

    Arrows that go far sideways get more room to bend. Gives the height.
    """
    bottom = 0.0
    for row in rows:
        sideways = [abs(cell.x - upper.x) for cell in row for upper, _ in cell.above]
        top = bottom + (min(LEAST_ROW_GAP + max(sideways) / 12, MOST_ROW_GAP) if sideways else 0)
        height = max((cell.height for cell in row), default=0)
        for cell in row:
            cell.y, cell.row_height = top + height / 2, height
        bottom = top + height
    return bottom
