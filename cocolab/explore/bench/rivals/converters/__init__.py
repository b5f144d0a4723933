"""Scripts that each run in a process of their own, and import nothing from cocolab."""
