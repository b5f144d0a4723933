"""int8: rounds the weights, and finds the range of each layer's input."""
