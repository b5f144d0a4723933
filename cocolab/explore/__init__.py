"""Whole experiments: the main job, the benchmark against other runtimes, the self-check."""
