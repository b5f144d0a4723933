"""Measuring a network: the quality of its answers, its arithmetic and its time."""
