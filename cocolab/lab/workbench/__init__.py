"""The workbench: controls that edit `Settings`, and views of the results. Start at `widget.py`."""
