"""Calls of torch's and ONNX's operators: how to run one, its type and its FLOPs."""
