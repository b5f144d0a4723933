"""The generators of every operator but the convolution."""
