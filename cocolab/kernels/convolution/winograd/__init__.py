"""Winograd's convolution: dense or with zeros among its transformed weights, in floats or int16."""
