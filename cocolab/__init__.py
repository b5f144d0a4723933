"""Prune a network into shapes that a compiler can exploit, and compile it to SIMD kernels."""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cocolab import apps, course, mlgo, papers
    from cocolab.compiler import Compiled, compile, load
    from cocolab.errors import Error
    from cocolab.explore.budget.fitting import fit
    from cocolab.explore.budget.sensitivities import sensitivity
    from cocolab.explore.study.sweeps import compare, sweep
    from cocolab.explore.wootz.searching import search
    from cocolab.graph import Graph
    from cocolab.graph.rewriting.checking import check_rule
    from cocolab.graph.rewriting.rule import Rule
    from cocolab.graph.rewriting.rules import RULES
    from cocolab.graph.simplifier import simplify
    from cocolab.lab.apps import AppPlayer
    from cocolab.lab.mlgo import EvictionExplorer, InliningExplorer
    from cocolab.lab.rewrites.explorer import RewriteExplorer
    from cocolab.lab.workbench.widget import Workbench
    from cocolab.measure.metrics import higher_is_better, lower_is_better
    from cocolab.measure.quality import evaluate
    from cocolab.measure.work import flops
    from cocolab.pruning import Admm, Recipe, hold_zeros, masks, prune, sparsity
    from cocolab.zoo import load_dataset, load_model

__all__ = [
    "RULES",
    "Admm",
    "AppPlayer",
    "Compiled",
    "Error",
    "EvictionExplorer",
    "Graph",
    "InliningExplorer",
    "Recipe",
    "RewriteExplorer",
    "Rule",
    "Workbench",
    "apps",
    "check_rule",
    "compare",
    "compile",
    "course",
    "evaluate",
    "fit",
    "flops",
    "higher_is_better",
    "hold_zeros",
    "load",
    "load_dataset",
    "load_model",
    "lower_is_better",
    "masks",
    "mlgo",
    "papers",
    "prune",
    "search",
    "sensitivity",
    "simplify",
    "sparsity",
    "sweep",
]

# These are imported when asked for: `mlgo` runs without torch, and only `lab` needs Jupyter.
_NAMES_IN = {
    "compiler": ["Compiled", "compile", "load"],
    "errors": ["Error"],
    "explore.budget.fitting": ["fit"],
    "explore.budget.sensitivities": ["sensitivity"],
    "explore.study.sweeps": ["compare", "sweep"],
    "explore.wootz.searching": ["search"],
    "graph": ["Graph"],
    "graph.rewriting.checking": ["check_rule"],
    "graph.rewriting.rule": ["Rule"],
    "graph.rewriting.rules": ["RULES"],
    "graph.simplifier": ["simplify"],
    "lab.apps": ["AppPlayer"],
    "lab.mlgo": ["EvictionExplorer", "InliningExplorer"],
    "lab.rewrites.explorer": ["RewriteExplorer"],
    "lab.workbench.widget": ["Workbench"],
    "measure.metrics": ["higher_is_better", "lower_is_better"],
    "measure.quality": ["evaluate"],
    "measure.work": ["flops"],
    "pruning": ["Admm", "Recipe", "hold_zeros", "masks", "prune", "sparsity"],
    "zoo": ["load_dataset", "load_model"],
}
_WITHOUT_TORCH = ("Error", "errors", "mlgo")


def __getattr__(name: str) -> Any:
    found = _imported(name)
    if name not in _WITHOUT_TORCH:
        # The rest adds little to torch, and makes paths such as `cocolab.measure.quality` work.
        for home in _NAMES_IN:
            if not home.startswith("lab."):
                importlib.import_module(f"cocolab.{home}")
    globals()[name] = found
    return found


def _imported(name: str) -> Any:
    for home, names in _NAMES_IN.items():
        if name in names:
            return getattr(importlib.import_module(f"cocolab.{home}"), name)
    may_be_a_module = name.isidentifier() and not name.startswith("_")  # `__main__` would run
    if may_be_a_module and importlib.util.find_spec(f"cocolab.{name}"):
        return importlib.import_module(f"cocolab.{name}")
    raise AttributeError(f"module 'cocolab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _note_who_has_torchs_threads() -> None:
    """A forked child loses them, and can tell only if that module was imported by its parent."""
    if sys.modules.get("torch"):
        importlib.import_module("cocolab.runtime.system")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_who_has_torchs_threads)
