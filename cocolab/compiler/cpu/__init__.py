"""The back end for processors: from an optimised graph to a plan. Start at `backend.py`."""
