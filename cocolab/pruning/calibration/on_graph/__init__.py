"""Calibration of a network that has been traced to a graph."""
