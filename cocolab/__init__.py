"""Prune a network into shapes that a compiler can exploit, and compile it to SIMD kernels."""

from typing import TYPE_CHECKING, Any

from cocolab.compiler import Compiled, compile, load
from cocolab.errors import Error
from cocolab.explore.budget import fit
from cocolab.explore.sensitivities import sensitivity
from cocolab.explore.sweeps import compare, sweep
from cocolab.explore.wootz.searching import search
from cocolab.graph import Graph
from cocolab.graph.rewriting.checking import check_rule
from cocolab.graph.rewriting.rule import Rule
from cocolab.graph.rewriting.rules import RULES
from cocolab.graph.simplifier import simplify
from cocolab.measure.quality import evaluate
from cocolab.measure.work import flops
from cocolab.pruning import Admm, Recipe, hold_zeros, masks, prune, sparsity
from cocolab.zoo import load_dataset, load_model

if TYPE_CHECKING:
    from cocolab.lab.rewrite_explorer import RewriteExplorer
    from cocolab.lab.workbench import Workbench

__all__ = [
    "RULES",
    "Admm",
    "Compiled",
    "Error",
    "Graph",
    "Recipe",
    "RewriteExplorer",
    "Rule",
    "Workbench",
    "check_rule",
    "compare",
    "compile",
    "evaluate",
    "fit",
    "flops",
    "hold_zeros",
    "load",
    "load_dataset",
    "load_model",
    "masks",
    "prune",
    "search",
    "sensitivity",
    "simplify",
    "sparsity",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """The widgets need Jupyter and matplotlib, so each is imported only when it is asked for."""
    if name == "Workbench":
        from cocolab.lab.workbench import Workbench

        return Workbench
    if name == "RewriteExplorer":
        from cocolab.lab.rewrite_explorer import RewriteExplorer

        return RewriteExplorer
    raise AttributeError(f"module 'cocolab' has no attribute {name!r}")
