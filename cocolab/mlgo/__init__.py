"""Learned inlining and register allocation in real LLVM, after MLGO (Trofin and others, 2021).

Start reading at `episodes.py`. Only training needs torch, so it is imported when it is asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cocolab.mlgo.compiling import compile_file
from cocolab.mlgo.corpus import Unit, build_corpus, load_corpus
from cocolab.mlgo.evaluation import evaluate
from cocolab.mlgo.policy import Policy, load_policy

if TYPE_CHECKING:
    from cocolab.mlgo.environments import EvictionEnv, InliningEnv
    from cocolab.mlgo.training import train

__all__ = [
    "EvictionEnv",
    "InliningEnv",
    "Policy",
    "Unit",
    "build_corpus",
    "compile_file",
    "evaluate",
    "load_corpus",
    "load_policy",
    "train",
]

_HOMES = {"EvictionEnv": "environments", "InliningEnv": "environments", "train": "training"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cocolab.mlgo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cocolab.mlgo.{_HOMES[name]}"), name)
