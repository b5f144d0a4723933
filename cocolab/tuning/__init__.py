"""The auto-tuner: searches layouts and schedules on this machine, and remembers the best."""

from cocolab.tuning.records import without_records
from cocolab.tuning.report import Report

__all__ = ["Report", "without_records"]
