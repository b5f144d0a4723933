"""A picture's boxes: how much they overlap, which are duplicates, and how well two sets agree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SAME_OBJECT = 0.5  # the least overlap


@dataclass(frozen=True, eq=False)
class Boxes:
    """What a detector found in one picture. A slice, a mask or indices give some of them."""

    corners: np.ndarray  # [box, 4]: left, top, right and bottom, in pixels
    scores: np.ndarray  # from 0 to 1
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray | slice) -> "Boxes":
        return Boxes(self.corners[which], self.scores[which], self.classes[which])

    def best_first(self) -> "Boxes":
        return self[np.argsort(-self.scores, kind="stable")]


def overlaps(some: Boxes, others: Boxes) -> np.ndarray:
    """The intersection over the union of each pair, as `[some, others]`."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (high - low).clip(min=0).prod(axis=-1)

    low, high = some.corners[:, None, :2], some.corners[:, None, 2:]
    other_low, other_high = others.corners[:, :2], others.corners[:, 2:]
    shared = area(np.maximum(low, other_low), np.minimum(high, other_high))
    return shared / (area(low, high) + area(other_low, other_high) - shared).clip(min=1e-12)


def without_duplicates(boxes: Boxes, overlap: float) -> Boxes:
    """Non-maximum suppression: each box that stays removes the worse ones that overlap it more.

    Classes are ignored, so an object that might be either of two things gets one box.
    """
    boxes = boxes.best_first()
    is_duplicate, stays = overlaps(boxes, boxes) > overlap, np.ones(len(boxes), bool)
    for box in range(len(boxes)):
        if stays[box]:
            stays[box + 1 :] &= ~is_duplicate[box, box + 1 :]
    return boxes[stays]


def matches(found: Boxes, wanted: Boxes, overlap: float = SAME_OBJECT) -> np.ndarray:
    """Which of the found boxes are wanted ones: of their class, and overlapping them so much.

    The best boxes choose first, and a wanted box counts once.
    """
    fits = overlaps(found, wanted) * (found.classes[:, None] == wanted.classes)
    hits, near = np.zeros(len(found), bool), np.flatnonzero((fits >= overlap).any(axis=1))
    for box in near[np.argsort(-found.scores[near], kind="stable")]:
        if fits[box, best := fits[box].argmax()] >= overlap:
            hits[box], fits[:, best] = True, 0
    return hits


def average_precision(found: Sequence[Boxes], wanted: Sequence[Boxes]) -> float:
    """The area under precision against recall, with all pictures and classes in one ranking.

    As in Pascal VOC, a precision is raised to the best at any higher recall. It is NaN if no box
    is wanted.
    """
    if not (total := sum(map(len, wanted))):
        return np.nan
    hits = np.concatenate([matches(*pair) for pair in zip(found, wanted, strict=True)])
    hits = hits[np.argsort(-np.concatenate([boxes.scores for boxes in found]), kind="stable")]
    precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
    return float(np.maximum.accumulate(precisions[::-1])[::-1][hits].sum() / total)
