"""Datasets by name, and the readers of pictures, tables, arrays, sound and text."""
