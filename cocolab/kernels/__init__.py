"""Kernels: the generators of vector code, what they are told, and their plain Numba twins."""
