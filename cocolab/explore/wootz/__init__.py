"""Composable pruning search, after Wootz (Guan, Shen and Lim, 2019). Start at `searching.py`."""
