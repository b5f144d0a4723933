"""Writes a graph as an ONNX file. Start reading at `export.py`."""
