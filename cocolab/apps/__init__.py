"""Style transfer, colouring and super-resolution, on pictures and video."""
