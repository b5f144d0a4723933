"""Pruning by training. Start reading at `method.py`."""
