"""Style transfer, colouring and super-resolution, on pictures and video."""

from cocolab.apps.app import NAMES, App, load
from cocolab.apps.frames import Yuv
from cocolab.apps.training.loop import train

__all__ = ["NAMES", "App", "Yuv", "load", "train"]
