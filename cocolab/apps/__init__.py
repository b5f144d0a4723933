"""Style transfer, colouring, super-resolution and a detector's boxes, on pictures and video."""

from cocolab.apps import detection
from cocolab.apps.app import NAMES, App, load
from cocolab.apps.frames import Yuv
from cocolab.apps.media.clips import Clip
from cocolab.apps.training.loop import train

__all__ = ["NAMES", "App", "Clip", "Yuv", "detection", "load", "train"]
