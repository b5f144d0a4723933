"""A built-in rule is a function from a value to its replacement, or to None."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch

from cocolab.graph.node import Shape
from cocolab.graph.rewriting.rule import Example, Function, Rule
from cocolab.graph.value import Value

Rewriter = Callable[[Value], Value | None]
ANY = ()
REGISTERED: dict[str, Rule] = {}


class BuiltIn(Rule):
    built_in = True

    def __init__(
        self, name: str, function: Rewriter, roots: Collection[str], exact: bool, example: Example
    ) -> None:
        self.name, self.exact, self.example = name, exact, example
        self.family = function.__module__.rpartition(".")[2]
        self._function, self._roots = function, roots
        self.on_floats: bool | None = None  # only on them, or never; None if it does not mind
        REGISTERED[name] = self

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self._function) or "").partition("\n\n")[0].split())

    def give(self, traits: dict[str, bool]) -> None:
        for trait, holds in traits.items():
            assert hasattr(self, trait), trait
            setattr(self, trait, holds)

    @property
    def examples(self) -> list[Example]:
        return [self.example]

    def looks_at(self, op: str) -> bool:
        return not self._roots or op in self._roots

    def apply(self, value: Value) -> Value | None:
        if self.on_floats is not None and value.dtype.is_floating_point != self.on_floats:
            return None
        return self._function(value)


def exact(
    roots: str | Collection[str],
    example: Function,
    *shapes: Shape,
    dtype: torch.dtype = torch.float32,
    **traits: bool,
) -> Callable[[Rewriter], Rewriter]:
    """Register a rule that keeps every bit. It is tried on nodes of the operators in `roots`.

    `traits` are flags of `Rule`, such as `same_layout`.
    """

    def register(function: Rewriter) -> Rewriter:
        sample = Example(example, shapes, dtype)
        rule = BuiltIn(function.__name__, function, _listed(roots), True, sample)
        rule.give(traits)
        return function

    return register


def fast_math(
    roots: str | Collection[str],
    example: Function,
    *shapes: Shape,
    integers: bool = False,
    **traits: bool,
) -> Callable[[Rewriter], Rewriter]:
    """Register a rule that holds for real numbers, and so is tried only on floats.

    With `integers` it is also a law of arithmetic that wraps around, and has an exact twin.
    """

    def register(function: Rewriter) -> Rewriter:
        name, sample = function.__name__, Example(example, shapes)
        BuiltIn(name, function, _listed(roots), False, sample).give(traits | {"on_floats": True})
        if integers:
            sample = replace(sample, dtype=torch.int64)
            BuiltIn(f"{name}_on_integers", function, _listed(roots), True, sample).on_floats = False
        return function

    return register


def _listed(roots: str | Collection[str]) -> Sequence[str]:
    return roots.split() if isinstance(roots, str) else list(roots)
