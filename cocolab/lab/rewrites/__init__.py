"""The rewrite explorer. What it shows is worked out in `cocolab.explore.rewrites`."""
