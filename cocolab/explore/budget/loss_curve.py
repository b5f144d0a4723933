"""Converts between the damage that the menu foresees and the loss that a trial measures."""

from collections.abc import Iterable

import numpy as np


class LossCurve:
    """Lines through the origin and some (damage, loss), which never fall.

    They are drawn against a power of the damage, with which a loss grows about in proportion.
    """

    def __init__(self, points: Iterable[tuple[float, float]], power: float) -> None:
        damages, losses = np.array([(0, 0), *sorted(points)], float).T
        self._power, self._damages = power, damages**power
        self._losses = np.maximum.accumulate(losses) + 1e-9 * np.arange(len(losses))

    def damage_at(self, loss: float, most_growth: float = np.inf) -> float:
        beyond = self._damages[-1] * min(loss / self._losses[-1], most_growth)
        return float(np.interp(loss, self._losses, self._damages, right=beyond)) ** (
            1 / self._power
        )

    def loss_at(self, damage: float) -> float:
        wanted = damage**self._power
        beyond = self._losses[-1] * wanted / self._damages[-1]
        return float(np.interp(wanted, self._damages, self._losses, right=beyond))
