"""Which format suits a weight."""

import numpy as np

from cocolab.storage.arrays import Dense, Storage
from cocolab.storage.bcrc import Bcrc
from cocolab.storage.fkw import Fkw
from cocolab.storage.patterns import PatternSet, masks_of, patterns_of
from cocolab.storage.rows import Blocks, Csr, stack_filters

Format = type[Dense | Fkw | Blocks | Csr | Bcrc]


class Formats(dict[str, Format]):
    """Lists the formats that have kernels. A look-up also finds the one that only files hold."""

    def __missing__(self, kind: str) -> Format:
        return {Bcrc.kind: Bcrc}[kind]


FORMATS = Formats({form.kind: form for form in (Dense, Fkw, Blocks, Csr)})


def is_3x3(weight: np.ndarray) -> bool:
    return weight.shape[2:] == (3, 3)


def stored_weights(weight: np.ndarray, patterns: PatternSet | None) -> dict[str, int]:
    """How many values each kernel's format would hold, the zeros that it cannot skip included."""
    kept = weight != 0
    counts = {"dense": weight.size}
    if patterns:
        counts["fkw"] = int(np.count_nonzero(masks_of(weight))) * len(patterns[0])
    blocks = stack_filters(kept, Blocks.height).any(axis=1)
    counts["block"] = int(np.count_nonzero(blocks)) * Blocks.height
    counts["csr"] = int(np.count_nonzero(kept))
    return counts


def encode(
    weight: np.ndarray, kind: str, patterns: PatternSet | None = None, *, reorder: bool = True
) -> Storage:
    if kind == "fkw":
        return Fkw.from_dense(weight, patterns, reorder=reorder)
    return FORMATS[kind].from_dense(weight)


def smallest(weight: np.ndarray) -> Storage:
    """The weight in whichever format takes the fewest bytes."""
    patterns = patterns_of(masks_of(weight)) if is_3x3(weight) else None
    counts = stored_weights(weight, patterns)
    counts["bcrc"] = counts["csr"]
    best: Storage = Dense.from_dense(weight)
    for kind in sorted(counts, key=counts.__getitem__):
        if counts[kind] * weight.itemsize < best.nbytes:  # else its values alone are too many
            best = min(best, encode(weight, kind, patterns), key=lambda form: form.nbytes)
    return best
