"""Prune a network into shapes that a compiler can exploit, and compile it to SIMD kernels."""

from cocolab.compiler import Compiled, compile, load
from cocolab.errors import Error
from cocolab.measure.quality import evaluate
from cocolab.measure.work import flops
from cocolab.pruning import Recipe, prune, sparsity
from cocolab.zoo import load_dataset, load_model

__all__ = [
    "Compiled",
    "Error",
    "Recipe",
    "compile",
    "evaluate",
    "flops",
    "load",
    "load_dataset",
    "load_model",
    "prune",
    "sparsity",
]
