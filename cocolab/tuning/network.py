"""Tunes a network within a budget: first its layout, and then its layers in that layout."""

import warnings
from collections.abc import Callable
from functools import partial

from cocolab.errors import CocolabWarning
from cocolab.kernels.layout import Grid
from cocolab.measure.timing import BusyError
from cocolab.tuning import records
from cocolab.tuning.layout_search import LayoutSearch
from cocolab.tuning.network_timer import Network
from cocolab.tuning.report import Report
from cocolab.tuning.stopwatch import Stopwatch
from cocolab.tuning.task import NetworkTask, Scheduler
from cocolab.tuning.tuner import has_an_answer, tune_layers

_LAYOUT_SHARE = 0.25  # of the budget


def tune(
    task: NetworkTask, lower: Callable[[Scheduler, Grid | None], Network], budget: float
) -> tuple[Scheduler, Grid | None, Report]:
    """Search for the schedules and the grid, and report on it. `lower` makes the network."""
    record = records.look_up_grid(task)
    grid = record.grid if record else None
    if not task.grids:  # it has no convolution
        return records.stored_schedule, grid, Report()
    if not task.target.runs_here:
        message = f"This machine cannot run code for {task.target.name}, so cannot tune it."
        warnings.warn(message, CocolabWarning, stacklevel=1)
        return records.stored_schedule, grid, Report()
    try:
        return _search(task, lower, budget, record)
    except BusyError as error:
        warnings.warn(f"Nothing was tuned. {error}", CocolabWarning, stacklevel=1)
        return records.stored_schedule, grid, Report()


def _search(
    task: NetworkTask,
    lower: Callable[[Scheduler, Grid | None], Network],
    budget: float,
    record: records.GridRecord | None,
) -> tuple[Scheduler, Grid | None, Report]:
    grid, layout = record.grid if record else None, None
    stopwatch = Stopwatch(task.target, task.threads)
    is_open = len(task.grids) > 1 and (record is None or record.budget < budget)
    if is_open and all(map(has_an_answer, task.storages.values())):
        # With the schedules on record, so that a new grid must beat the old one as it was tuned.
        search = LayoutSearch(task, partial(lower, records.stored_schedule), grid, stopwatch)
        layout = search.run(_LAYOUT_SHARE * budget)
        grid = layout.kept if layout else grid
    scheduler, report = tune_layers(lambda schedule: lower(schedule, grid), budget, stopwatch)
    if layout:  # only now, so that a search that is cancelled leaves no record
        records.store_grid(task, records.GridRecord(grid, budget))
        report = report.after(layout)
    if report.searched and (complaint := stopwatch.complaint()):
        warnings.warn(
            f"While tuning, {complaint}, so better schedules may have been "
            "missed. On a quiet machine, give a larger tune=, or run `cocolab tune --again`.",
            CocolabWarning,
            stacklevel=1,
        )
    return scheduler, grid, report
