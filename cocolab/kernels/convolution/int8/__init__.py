"""The convolution in int8."""
