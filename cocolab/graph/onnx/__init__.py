"""Reads an ONNX file as a graph. Start reading at `reading.py`."""
