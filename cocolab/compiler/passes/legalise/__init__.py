"""Writes calls of torch and ONNX as cocolab's own operators, where those have kernels.

The importers leave these calls alone, since `simplify` must write them back as they came. No later
pass, and no back end, knows a name of torch's or ONNX's.
"""
