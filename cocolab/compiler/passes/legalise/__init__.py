"""Spells torch's and ONNX's calls as cocolab's own operators, where those have kernels."""
