"""A compiled network as data, and the one loop that runs it on a team of threads."""
