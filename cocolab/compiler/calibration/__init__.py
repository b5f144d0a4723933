"""Calibrates int8 on data: finds each layer's range, and compares it with float32."""
