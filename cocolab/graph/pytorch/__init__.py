"""Traces a torch module into a graph. Start reading at `tracing.py`."""
