"""The table of storage formats, and the choice of the smallest for a weight."""

from collections.abc import Iterable

import numpy as np

from cocolab.storage.arrays import Dense, Storage
from cocolab.storage.bcrc import Bcrc
from cocolab.storage.fkw import Fkw
from cocolab.storage.patterns import PatternSet
from cocolab.storage.rows import Blocks, Csr

FORMATS: dict[str, type[Storage]] = {form.kind: form for form in (Dense, Fkw, Blocks, Csr, Bcrc)}


def stored_weights(weight: np.ndarray, kinds: Iterable[str] = FORMATS) -> dict[str, int]:
    """How many values each format would hold, of those that can hold the weight."""
    return {kind: FORMATS[kind].count(weight) for kind in kinds if FORMATS[kind].holds(weight)}


def encode(
    weight: np.ndarray, kind: str, patterns: PatternSet | None = None, *, reorder: bool = True
) -> Storage:
    """The weight in the format of that name. Only FKW takes a pattern set, or is reordered."""
    if kind == Fkw.kind:
        return Fkw.from_dense(weight, patterns, reorder=reorder)
    return FORMATS[kind].from_dense(weight)


def smallest(weight: np.ndarray) -> Storage:
    """The weight in whichever format takes the fewest bytes."""
    counts = stored_weights(weight)
    best: Storage = Dense.from_dense(weight)
    for kind in sorted(counts, key=counts.__getitem__):
        if counts[kind] * weight.itemsize < best.nbytes:  # else its values alone are too many
            best = min(best, encode(weight, kind), key=lambda form: form.nbytes)
    return best
