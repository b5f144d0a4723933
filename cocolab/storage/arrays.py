"""What every storage format has: a weight's shape, its kept values, and arrays that place them."""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from cocolab.errors import InputError


@dataclass(frozen=True, eq=False)
class Storage:
    kind: ClassVar[str]

    shape: tuple[int, ...]
    weight: np.ndarray

    def to_dense(self) -> np.ndarray:
        raise NotImplementedError

    def check(self) -> None:
        """Refuse arrays that contradict each other, as those from a damaged file may."""
        require(self.weight.dtype == np.float32, "the weights are not float32")
        indices = (array for name, array in self.arrays.items() if name != "weight")
        require(all(a.dtype.kind == "u" and a.itemsize <= 4 for a in indices), "an index is odd")

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {part.name: getattr(self, part.name) for part in fields(self)[1:]}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def index_bytes(self) -> int:
        """Everything but the weights themselves."""
        return self.nbytes - self.weight.nbytes


@dataclass(frozen=True, eq=False)
class Dense(Storage):
    kind = "dense"

    @classmethod
    def from_dense(cls, weight: np.ndarray) -> "Dense":
        return cls(weight.shape, weight)

    def to_dense(self) -> np.ndarray:
        return self.weight

    def check(self) -> None:
        super().check()
        require(self.weight.shape == self.shape, "the weights have another shape")


def narrowest(values: np.ndarray) -> np.ndarray:
    """Counts or indices in the smallest unsigned type that holds them."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def running_total(counts: np.ndarray) -> np.ndarray:
    """Along the last axis, from zero, so that item i spans `total[i]` to `total[i + 1]`."""
    return np.cumulative_sum(counts, axis=-1, dtype=np.int64, include_initial=True)


def lengths(total: np.ndarray) -> np.ndarray:
    """The inverse of `running_total`."""
    return np.diff(total.astype(np.int64))


def is_running_total(total: np.ndarray, ends: np.ndarray | int) -> bool:
    starts_and_ends = (total[..., 0] == 0).all() and (total[..., -1] == ends).all()
    return bool(starts_and_ends and (lengths(total) >= 0).all())


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)
