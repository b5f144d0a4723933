"""Generators of OpenCL C 1.2. Start reading at `convolution.py`."""
