"""Pruning by calibration: each layer is refitted to give what the dense layer gave.

Start reading at `method.py`. `on_graph` and `eager` are two ways to gather a layer's `moments`, or
those of its `places`, and `least_squares` solves for its weights.
"""
