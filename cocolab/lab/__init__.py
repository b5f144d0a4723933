"""The workbench: widgets that edit `Settings` and draw results. They compute nothing."""
