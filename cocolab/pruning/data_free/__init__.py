"""Pruning with no data: calibration on inputs that are made up from the network alone."""
