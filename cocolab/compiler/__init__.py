"""The stages from a network to a plan, the compiled network, and its file."""

from cocolab.compiler.compiled import Compiled, compile, load

__all__ = ["Compiled", "compile", "load"]
