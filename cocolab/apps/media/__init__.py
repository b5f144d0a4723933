"""Reads pictures and video into an application, and writes what it gives.

Start reading at `pipeline.py`.
"""

from cocolab.apps.media.pictures import process_picture
from cocolab.apps.media.pipeline import convert, stream
from cocolab.apps.media.report import Report

__all__ = ["Report", "convert", "process_picture", "stream"]
