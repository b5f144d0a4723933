"""Fourteen of today's networks, whole, beside ONNX Runtime. The tests run their small forms."""
