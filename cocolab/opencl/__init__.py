"""Kernels in OpenCL C 1.2 for GPUs, and what runs them. Start reading at `convolution.py`."""
