"""The search for a network's grid of lanes. Layers hand their layout on, so it is run whole."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cocolab.errors import CocolabWarning
from cocolab.kernels.layout import Grid
from cocolab.measure.agreement import TOLERANCE
from cocolab.measure.timing import clearly_faster, median_ratio
from cocolab.support.progress import checkpoint
from cocolab.tuning.network_timer import Network, NetworkTimer, time_both
from cocolab.tuning.report import LayoutOutcome, LayoutTrial, grid_name
from cocolab.tuning.stopwatch import Stopwatch
from cocolab.tuning.task import NetworkTask

_TRYING = 0.7  # of the time; the rest is for confirming
# In int8, a float32 layer's last bit may change a code of the next, and so on down the network.
_TOLERANCES = {"float32": TOLERANCE, "int8": 0.05}


class LayoutSearch:
    """Times each grid beside `default`, the one in use. With None the compiler chooses."""

    def __init__(
        self,
        task: NetworkTask,
        lower: Callable[[Grid | None], Network],
        default: Grid | None,
        stopwatch: Stopwatch,
    ) -> None:
        self._task, self._lower, self._default, self._watch = task, lower, default, stopwatch

    def run(self, deadline: float) -> LayoutOutcome | None:
        """Search until the deadline. Gives None if no grid would change the network's layouts."""
        network, threads = self._lower(self._default), self._task.threads
        usual = NetworkTimer(network, threads)
        self._watch.warm_up()
        wanted, trials = usual.answers(), []
        best, least, seconds = None, 1.0, self._watch.undisturbed(partial(usual.whole, self._watch))
        for grid, other in self._others(network):
            rival, ratio = NetworkTimer(other, threads), None
            if all(self._agrees(found, wanted[name]) for name, found in rival.answers().items()):
                ratio = median_ratio(*time_both(rival, usual, NetworkTimer.whole, self._watch))
                if ratio < least:
                    best, least = (grid, rival), ratio
            else:
                message = f"Tuning: the network gave another answer in {grid_name(grid)}, which "
                warnings.warn(f"{message}is not used.", CocolabWarning, stacklevel=1)
            trials.append(LayoutTrial(grid, ratio))
            if self._watch.elapsed > _TRYING * deadline:
                break
        if not trials:
            return None
        kept, gain = self._default, 1.0
        if best:  # the least of several ratios is likely to be a lucky one
            times = time_both(best[1], usual, NetworkTimer.whole, self._watch, deadline)
            seconds = statistics.median(times[1])
            if clearly_faster(*times):
                kept, gain = best[0], median_ratio(*times)
        ms, at = 1e3 * seconds, self._watch.elapsed
        return LayoutOutcome(self._default, kept, ms, ms * gain, tuple(trials), at)

    def _others(self, network: Network) -> Iterator[tuple[Grid | None, Network]]:
        """Each distinct way to lay the network out."""
        seen = [network.layouts]
        for grid in (None, *self._task.grids):
            checkpoint()
            if grid != self._default and (other := self._lower(grid)).layouts not in seen:
                seen.append(other.layouts)
                yield grid, other

    def _agrees(self, found: np.ndarray, wanted: np.ndarray) -> bool:
        """Whether two answers agree. Noise may leave a function's domain, so NaN equals NaN."""
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        allowed = _TOLERANCES[self._task.precision] * largest
        return np.allclose(found, wanted, rtol=0, atol=allowed, equal_nan=True)
