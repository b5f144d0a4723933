"""A policy's result on a module, and how it compares with LLVM's over many."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cocolab.mlgo.corpus import Unit
from cocolab.mlgo.episodes import INLINING, Episode, play
from cocolab.mlgo.policy import Policy

LEAST_COST = 1.0  # added before a ratio of spill costs is taken, as a function may have none


class Score(NamedTuple):
    cost: float
    spill_costs: dict[str, float]
    asked_about: frozenset[str]  # the functions in which an eviction was decided

    @classmethod
    def of(cls, episode: Episode) -> "Score":
        functions = frozenset(question.function for question in episode.questions)
        return cls(episode.cost, episode.spill_costs, functions)


def score(unit: Unit, problem: str, policy: Policy | None, timeout: float) -> Score:
    return Score.of(play(problem, unit, policy, logged=problem != INLINING, timeout=timeout))


def change(problem: str, pairs: Iterable[tuple[Score, Score]]) -> float:
    """The change from each first score to its second, as a share: -0.03 is 3% better.

    Sizes add up. But a few deep loops have nearly all of the spill cost, so that is a geometric
    mean, over the functions in which there was something to decide.
    """
    pairs = list(pairs)
    if problem == INLINING:
        before, after = (sum(pair[side].cost for pair in pairs) for side in (0, 1))
        return after / before - 1 if before else 0.0
    ratios = [
        (new.spill_costs[function] + LEAST_COST) / (old.spill_costs[function] + LEAST_COST)
        for old, new in pairs
        for function in sorted(old.asked_about | new.asked_about)
        if function in old.spill_costs and function in new.spill_costs
    ]
    return float(np.expm1(statistics.fmean(np.log(ratios)))) if ratios else 0.0
