"""Keeps a network's stored weights, so that a new shape of input need not encode them again."""

from collections import defaultdict

import numpy as np

from cocolab.storage import Storage

_KEPT = 16  # for each layer; a stack of recurrent layers has several weights under one name


class WeightCache:
    """Weights are known by their values, since the simplifier makes some anew for each shape."""

    def __init__(self) -> None:
        self._known: dict[str, list[tuple[np.ndarray, Storage]]] = defaultdict(list)

    def find(self, layer: str, weight: np.ndarray) -> Storage | None:
        return next((s for other, s in self._known[layer] if _is_same(weight, other)), None)

    def put(self, layer: str, weight: np.ndarray, storage: Storage) -> None:
        others = [pair for pair in self._known[layer] if pair[1] is not storage]
        self._known[layer] = [*others[1 - _KEPT :], (weight, storage)]


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)
