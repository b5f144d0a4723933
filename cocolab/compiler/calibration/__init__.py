"""Calibrates int8 on data: rounds the weights, finds each layer's range, and checks them both."""
