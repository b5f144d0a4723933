"""Works out `Size` formulas as a module runs.

While torch.export watches, sizes are `SymInt`s. Comparing one would fix it to the example's, so
nothing here compares them.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from cocolab.graph.node import map_attrs
from cocolab.graph.sizes import Atom, Size


def evaluated(tree: Any, symbols: Mapping[str, Any]) -> Any:
    """Attributes or a result, with a number for each formula."""

    def of_size(size: Any) -> Any:
        if type(size) is not Size:
            return size
        return sum(times * math.prod(map(of_atom, atoms)) for atoms, times in size.terms)

    def of_atom(atom: Atom) -> Any:
        if atom.kind == "symbol":
            return symbols[atom.parts[0]]
        return reduce(_FUNCTIONS[atom.kind], map(of_size, atom.parts))

    return map_attrs(tree, of_size)


def _broadcast(a: Any, b: Any) -> Any:
    """The larger, except that 1 gives way to 0."""
    if type(a) is type(b) is int:
        return b if a == 1 else a
    return torch.sym_max(a, b)


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "broadcast": _broadcast,
}
