"""A network and its data under many settings: what `run`, sweeps and the workbench measure with."""
