"""Lesson 2: algebraic rewrites and floating point."""

from collections.abc import Callable
from typing import Any

import torch

from cocolab.course.exercise import Answer, Trial, Wrong, exercise
from cocolab.course.listing import traced
from cocolab.graph import Graph
from cocolab.graph.rewriting.checking import check_rule
from cocolab.graph.rewriting.engine import rewrite
from cocolab.graph.rewriting.queries import same_bits
from cocolab.graph.rewriting.rule import Rule

LAWS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "x - x == 0": lambda x: (x - x, torch.zeros_like(x)),
    "(x + 1) - 1 == x": lambda x: ((x + 1) - 1, x),
    "x / 5 == x * 0.2": lambda x: (x / 5, x * 0.2),
    "(x * x).sqrt() == x.abs()": lambda x: ((x * x).sqrt(), x.abs()),
}


@exercise
def law_breakers(answer: Answer) -> None:
    trial = Trial(answer)
    if not isinstance(trial.given, dict) or trial.given.keys() != LAWS.keys():
        raise trial.wrong("It should give a number for each law.", wanted=dict.fromkeys(LAWS, 1.0))
    for law, sides in LAWS.items():
        left, right = sides(torch.tensor(float(trial.given[law])))
        if same_bits(left, right):
            raise Wrong(
                f"{law} holds for this number, in float32.",
                input=f"x = {trial.given[law]!r}",
                given=f"{left.item()!r} on both sides",
                wanted="sides that differ",
            )


@exercise
def absolute_rule(answer: Answer) -> None:
    rule = _sound_rule(answer)
    graph = traced(lambda x: (-(y := x.sin())).relu() + y.relu(), (2, 3))
    if [node.op for node in _fired(rule, graph).nodes] != ["sin", "abs"]:
        raise Wrong("It leaves more than it need.", input=graph, given=_fired(rule, graph))
    if not rule.exact:
        raise Wrong(
            "It is right, but too modest: it keeps every bit, and should say so.", input=rule
        )
    other = traced(lambda x, y: x.relu() + (-y).relu(), (2, 3), (2, 3))
    if (changed := rewrite(other, [rule], fast_math=True)).rewrites:
        raise Wrong("It fires on two different inputs.", input=other, given=changed)


@exercise
def mean_first_rule(answer: Answer) -> None:
    rule = _sound_rule(answer)
    graph = traced(lambda x, w: (x @ w).mean(0), (4, 3), (3, 2))
    after = _fired(rule, graph)
    if after.flops != 12:
        raise Wrong("Only one row need be multiplied.", input=graph, given=after, wanted="12 FLOPs")


def _sound_rule(answer: Answer) -> Rule:
    trial = Trial(answer)
    if not isinstance(rule := trial.given, Rule):
        raise trial.wrong("It should give a rule.", wanted="cocolab.Rule(name, ...)")
    if found := check_rule(rule, trials=12):
        claim = "It claims to be exact, but changes bits" if rule.exact else "It changes the answer"
        raise Wrong(f"{claim}: {found}.", input=rule, given=found.after, wanted=found.before)
    return rule


def _fired(rule: Rule, graph: Graph) -> Graph:
    if not (after := rewrite(graph, [rule], fast_math=True)).rewrites:
        raise Wrong("Its pattern is not found in this graph.", input=graph, given=rule)
    return after
