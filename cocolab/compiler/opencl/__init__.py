"""The back end for GPUs: from an optimised graph to launches. Start at `backend.py`."""
