"""Grades a class's notebooks. Start reading at `marking.py`."""
