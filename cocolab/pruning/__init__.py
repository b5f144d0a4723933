"""Puts zeros into a network's weights, in shapes that the compiler can exploit.

Start reading at `methods.py`, then `planner.py`, `jobs.py` and `schemes.py`.
"""

from cocolab.pruning.admm.own_loop import Admm
from cocolab.pruning.layers import sparsity
from cocolab.pruning.methods import prune, to_winograd
from cocolab.pruning.recipe import Recipe
from cocolab.pruning.zeros import hold_zeros, masks

__all__ = ["Admm", "Recipe", "hold_zeros", "masks", "prune", "sparsity", "to_winograd"]
