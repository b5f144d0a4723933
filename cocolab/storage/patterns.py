"""Reading a pattern set back from the zeros of 3x3 kernels.

A pattern lists the taps that it keeps, numbered 0 to 8 by rows. A mask is the same as nine bits.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

Pattern = tuple[int, ...]
PatternSet = tuple[Pattern, ...]

# Up to this size a set is cheap enough to give to layers that use only a part of it.
_SHARED_UP_TO = 16


def is_3x3(weight: np.ndarray) -> bool:
    return weight.shape[2:] == (3, 3)


def masks_of(weight: np.ndarray) -> np.ndarray:
    """The mask of each kernel, `[filter, channel]`."""
    kept = (weight != 0).reshape(*weight.shape[:2], 9)
    masks = np.zeros(weight.shape[:2], np.uint16)
    for tap in range(9):
        masks |= kept[..., tap].astype(np.uint16) << tap
    return masks


def mask_of(pattern: Pattern) -> int:
    return sum(1 << tap for tap in pattern)


def patterns_of(masks: np.ndarray) -> PatternSet:
    """A sorted set of equally large patterns that covers every mask.

    A kernel whose kept weight happens to be zero adds no pattern of its own.
    """
    present = np.flatnonzero(np.bincount(masks.ravel())).tolist()
    entries = max(1, *(mask.bit_count() for mask in present))
    chosen: list[int] = []
    for mask in sorted(present, key=int.bit_count, reverse=True):
        if not any(mask & other == mask for other in chosen):
            while mask.bit_count() < entries:
                mask |= mask + 1  # takes in the lowest tap that is missing
            chosen.append(mask)
    return tuple(sorted(tuple(tap for tap in range(9) if mask >> tap & 1) for mask in chosen))


def share_patterns(by_layer: Mapping[str, PatternSet]) -> dict[str, PatternSet]:
    """Give layers the whole network's set, so that they share code at any pruning ratio."""
    by_entries: dict[int, set[Pattern]] = defaultdict(set)
    for patterns in by_layer.values():
        by_entries[len(patterns[0])].update(patterns)

    def shared(own: PatternSet) -> PatternSet:
        everyones = by_entries[len(own[0])]
        return (
            tuple(sorted(everyones)) if len(everyones) <= max(_SHARED_UP_TO, 2 * len(own)) else own
        )

    return {layer: shared(own) for layer, own in by_layer.items()}


def pattern_numbers(masks: np.ndarray, patterns: PatternSet) -> np.ndarray:
    """For each kernel, the first pattern that covers it; -1 for an empty kernel."""
    every_mask = np.arange(512)
    number = np.full(512, len(patterns), np.int16)
    for position, pattern in reversed(list(enumerate(patterns))):
        number[every_mask & ~mask_of(pattern) == 0] = position
    number[0] = -1
    return number[masks]
