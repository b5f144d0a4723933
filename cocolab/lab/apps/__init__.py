"""The widget of the applications' notebook. `cocolab.apps.media.playback` does the work."""

from cocolab.lab.apps.player import AppPlayer

__all__ = ["AppPlayer"]
