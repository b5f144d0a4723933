"""Spreads a budget over the layers, by the damage that pruning each one does.

Start reading at `spreading.py`.
"""
