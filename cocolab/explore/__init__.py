"""Whole experiments: studies and sweeps, `fit`, the search, benchmarks and the self-check."""
