"""The built-in rules, a family to a file. On each node they are tried in this order."""

from collections.abc import Mapping
from types import MappingProxyType

from cocolab.errors import InputError
from cocolab.graph.rewriting.rule import Rule
from cocolab.graph.rewriting.rules import (
    broadcasts,
    calls,
    chains,
    factoring,
    identities,
    layers,
    redundancy,
    shapes,
    slices,
    strength,
    transposes,
)
from cocolab.graph.rewriting.rules.registry import REGISTERED
from cocolab.support.options import suggest

_FAMILIES = (
    *(redundancy, calls, identities, shapes, strength, slices),
    *(broadcasts, transposes, factoring, chains, layers),
)
RULES: Mapping[str, Rule] = MappingProxyType(
    {
        name: rule
        for family in _FAMILIES
        for name, rule in REGISTERED.items()
        if family.__name__.endswith(f".{rule.family}")
    }
)


def rule_named(name: object) -> Rule:
    if not isinstance(name, str) or name not in RULES:
        raise InputError(f"There is no rule {name!r}. {suggest(name, RULES)}")
    return RULES[name]
