"""Prune a network into shapes that a compiler can exploit, and compile it to SIMD kernels."""

import importlib
import importlib.util
import os
import sys
from typing import Any

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that `mlgo` can run without torch.
_import_public, _, __all__ = lazy_loader.attach_stub(__name__, __file__)

_WITHOUT_TORCH = {"Error", "errors", "mlgo"}
_WIDGETS = {"AppPlayer", "EvictionExplorer", "InliningExplorer", "RewriteExplorer", "Workbench"}
_CORE = sorted(set(__all__) - _WIDGETS - {"apps", "course", "mlgo", "papers"})


def __getattr__(name: str) -> Any:
    found = _import_public(name) if name in __all__ else _import_submodule(name)
    if name not in _WITHOUT_TORCH:
        # The core adds little to torch, and makes paths such as `cocolab.measure.quality` work.
        for each in _CORE:
            _import_public(each)
    globals()[name] = found
    return found


def _import_submodule(name: str) -> Any:
    may_be_a_module = name.isidentifier() and not name.startswith("_")  # `__main__` would run
    if may_be_a_module and importlib.util.find_spec(f"cocolab.{name}"):
        return importlib.import_module(f"cocolab.{name}")
    raise AttributeError(f"module 'cocolab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _prepare_for_fork() -> None:
    """Import the module by which a forked child can tell that it has lost torch's threads."""
    if sys.modules.get("torch"):
        importlib.import_module("cocolab.runtime.system")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_for_fork)
