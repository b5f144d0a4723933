"""The convolution whose lanes hold filters, for small pictures."""
