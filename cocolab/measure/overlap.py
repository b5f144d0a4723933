"""Finds the samples that two sets share, so that nothing is scored on what it was fitted to.

Samples are known by a digest of their inputs. Each set is read once, and only digests are held.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from cocolab.batches import batches
from cocolab.errors import InputError
from cocolab.support.progress import checkpoint

DUPLICATES = 0.02  # the share of the smaller set that may be in both, as in many real datasets
REPEATS = 4  # of each input on average, in sets whose inputs can take only a few values
_ROLES = "scored data", "calibration data"


def require_apart(
    scored: Any, fitted: Any, names: tuple[str, str] = _ROLES, *, limit: int | None = None
) -> None:
    """Refuse data whose score would be flattered. `limit` is for `fitted`, as in `batches`."""
    require_distinct(scored, fitted, names)
    ours, theirs = Counter(sample_digests(scored)), Counter(sample_digests(fitted, limit))
    if ours != theirs and all(each.total() >= REPEATS * len(each) for each in (ours, theirs)):
        return  # any two draws from so few values share most of them
    smaller, shared = min(len(ours), len(theirs)), len(ours & theirs)
    if shared == smaller or shared > math.ceil(DUPLICATES * smaller):
        raise _leakage_error(
            f"{shared:,} of the {len(ours):,} samples of the {names[0]} are", names
        )


def require_distinct(scored: Any, fitted: Any, names: tuple[str, str] = _ROLES) -> None:
    """Refuse one dataset in both roles, whose contents a random transform would disguise."""
    if unloaded(scored) is unloaded(fitted):
        raise _leakage_error(f"The samples of the {names[0]} are", names)


def sample_digests(data: Any, limit: int | None = None) -> Iterator[bytes]:
    for inputs, _ in batches(data, 1, limit=limit):  # one at a time, as their sizes may differ
        checkpoint()
        yield sample_digest(inputs)


def sample_digest(inputs: Tensor) -> bytes:
    """A digest of the values alone, so that a copy of another width or layout has the same."""
    values = inputs.detach().to("cpu", torch.float32 if inputs.is_floating_point() else torch.int64)
    return hashlib.sha256(values.contiguous().numpy().data).digest()


def unloaded(data: Any) -> Any:
    """The dataset of a loader that reads all of it, in whatever order."""
    is_whole = isinstance(data, DataLoader) and type(data.sampler) in (
        RandomSampler,
        SequentialSampler,
    )
    return data.dataset if is_whole else data


def _leakage_error(subject: str, names: tuple[str, str]) -> InputError:
    return InputError(
        f"{subject} also in the {names[1]}, and fitting to them would flatter the score. "
        "Give two sets with no sample in common, such as a train and a test split."
    )
