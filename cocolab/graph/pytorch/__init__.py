"""From a torch module to a graph, and back. Start reading at `tracing.py`."""
