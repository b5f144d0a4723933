"""Trains an application's dense and pruned networks. Start reading at `loop.py`."""
