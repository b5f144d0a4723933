"""Puts zeros into a network's weights, in shapes that the compiler can exploit."""

from cocolab.pruning.layers import sparsity
from cocolab.pruning.methods import prune
from cocolab.pruning.recipe import Recipe

__all__ = ["Recipe", "prune", "sparsity"]
