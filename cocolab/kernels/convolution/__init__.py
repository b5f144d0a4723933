"""The convolution, by each of its methods. Start reading at `direct.py`, then `methods.py`."""
