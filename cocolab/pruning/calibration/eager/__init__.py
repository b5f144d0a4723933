"""Calibration of a network that is run as it is, and stopped at each product by a weight."""
