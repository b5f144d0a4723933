"""Boxes from a detector: its input, its output, how well two networks agree, and drawing."""

from cocolab.apps.detection.boxes import Boxes, matches
from cocolab.apps.detection.drawing import COCO_NAMES, drawn, side_by_side
from cocolab.apps.detection.yolox import Yolox

__all__ = ["COCO_NAMES", "Boxes", "Yolox", "drawn", "matches", "side_by_side"]
