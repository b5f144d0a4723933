"""Lays a layer's stored weights out for work-groups.

A work-item computes one *row*: a filter, or a few neighbours that share their loads. A row is a
list of *entries*, each a place in the input and the weights for the taps that start there. FKW's
entries come in one *run* for each pattern.

The rows of a work-group are a *team*. Its work-items move in lockstep, so a run takes as long as
its longest member's. The others are filled up with zeros, and then all have the same loops.
Reorder puts rows that are alike in one team, which leaves little to fill.
"""

import math
from typing import NamedTuple

import numpy as np

from cocolab.graph.node import Shape
from cocolab.graph.windows import Pair
from cocolab.kernels.kernel import ceil_div
from cocolab.storage import Dense, Storage
from cocolab.storage.arrays import running_total
from cocolab.storage.rows import stack_filters

Taps = tuple[Pair, ...]

_WHOLE_WINDOW, _WHOLE_LINE = 9, 16  # the most taps in an entry of a dense layer


class Packed(NamedTuple):
    """The entries, interleaved so that neighbouring work-items read neighbouring addresses."""

    firsts: np.ndarray  # each row's first filter, or -1 for a row that only fills its team
    bounds: np.ndarray  # run r of team t has the turns from `bounds[t * runs + r]` to the next
    columns: np.ndarray  # where each entry starts in a filter. Dense rows share one list
    weights: np.ndarray  # [turn, member, tap, filter]
    patterns: np.ndarray | None = None  # each entry's, if they are not sorted into runs


def taps_of(storage: Storage, window: Shape) -> tuple[Taps, ...]:
    """The rows and columns of an entry's taps, for each pattern."""
    if storage.pattern_set:
        return tuple(tuple(divmod(tap, 3) for tap in taps) for taps in storage.pattern_set)
    if not isinstance(storage, Dense) or window[1] > _WHOLE_LINE:
        return (((0, 0),),)
    height = window[0] if math.prod(window) <= _WHOLE_WINDOW else 1
    return (tuple((y, x) for y in range(height) for x in range(window[1])),)


def pack(storage: Storage, window: Shape, filters: int, members: int, *, reorder: bool) -> Packed:
    """Lay the weights out in rows of so many filters, and teams of so many rows."""
    if isinstance(storage, Dense):
        return _dense(storage.weight, len(taps_of(storage, window)[0]), filters, members)
    firsts, rows, columns, patterns, weights = storage.entries()
    runs = len(storage.pattern_set)
    if runs and reorder:  # a format with patterns has sorted its rows already
        counts = np.bincount(rows * runs + patterns, minlength=len(firsts) * runs)
        return _in_teams(firsts, counts.reshape(-1, runs), members, columns, weights)
    counts = np.bincount(rows, minlength=len(firsts))
    order = np.argsort(counts, kind="stable") if reorder else np.arange(len(counts))
    entries = np.lexsort((columns, np.argsort(order)[rows]))
    parts = (columns, weights, patterns) if runs else (columns, weights)
    return _in_teams(firsts[order], counts[order, None], members, *(p[entries] for p in parts))


def _in_teams(firsts: np.ndarray, counts: np.ndarray, members: int, *parts: np.ndarray) -> Packed:
    """Interleave each team's entries. `parts` list them by row and run, as `counts` counts."""
    runs, spare = counts.shape[1], -len(counts) % members
    longest = np.pad(counts, ((0, spare), (0, 0))).reshape(-1, members, runs).max(axis=1)
    bounds, starts = running_total(longest.ravel()), running_total(counts.ravel())
    owner = np.repeat(np.arange(counts.size), counts.ravel())
    row, run = np.divmod(owner, runs)
    team, member = np.divmod(row, members)
    turn = bounds[team * runs + run] + np.arange(len(owner)) - starts[owner]

    def spread(part: np.ndarray) -> np.ndarray:
        filled = np.zeros((bounds[-1], members, *part.shape[1:]), part.dtype)
        filled[turn, member] = part
        return filled

    return Packed(_filled(firsts, members), bounds, *map(spread, parts))


def _dense(weight: np.ndarray, taps: int, filters: int, members: int) -> Packed:
    teams, columns = ceil_div(len(weight), filters * members), np.arange(0, weight[0].size, taps)
    stacked = stack_filters(weight, filters * members).reshape(teams, members, filters, -1, taps)
    return Packed(
        _filled(np.arange(0, len(weight), filters), members),
        np.arange(teams + 1) * len(columns),
        columns,
        stacked.transpose(0, 3, 1, 4, 2),
    )


def _filled(firsts: np.ndarray, members: int) -> np.ndarray:
    return np.pad(firsts.astype(np.int64), (0, -len(firsts) % members), constant_values=-1)
