"""Pruning by calibration: each layer is refitted to give what the dense layer gave."""
