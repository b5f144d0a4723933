"""cocolab beside other runtimes, and beside itself with optimisations switched off."""
