"""The layers that `float32=` spares from rounding."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from cocolab.errors import InputError
from cocolab.graph import Graph, Node
from cocolab.graph.folding import fixed_names


@dataclass(frozen=True)
class Spared:
    """Each name is a layer's, a glob that fits it, or that of a module around it."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: Any) -> "Spared":
        is_several = isinstance(given, Iterable) and not isinstance(given, str)
        names = tuple(given) if is_several else () if given is None else (given,)
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"float32 takes a list of layers' names, not {given!r:.60}.")
        return cls(names)

    def __contains__(self, node: Node) -> bool:
        return any(_fits(name, node.label) for name in self.names)

    def check(self, trace: Graph) -> None:
        """Refuse a name that fits no layer with weights."""
        fixed = fixed_names(trace)
        labels = {node.label for node in trace.nodes if fixed & set(node.inputs)}
        for name in self.names:
            if not any(_fits(name, label) for label in labels):
                close = get_close_matches(name, labels, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else "explain() lists the layers."
                raise InputError(
                    f"float32 names {name!r}, which fits no layer with weights. {hint}"
                )


def _fits(name: str, label: str) -> bool:
    name, label = (each.partition("~")[0] for each in (name, label))  # a rewrite numbers its nodes
    return f"{label}.".startswith(f"{name}.") or fnmatchcase(label, name)
