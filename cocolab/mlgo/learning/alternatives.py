"""The ways in which an episode could have gone otherwise, and how far each would be felt."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from cocolab.mlgo.episodes import INLINING, Episode
from cocolab.mlgo.learning.credit import copies, place_of, reachable
from cocolab.mlgo.llvm.channel import Question
from cocolab.mlgo.llvm.child import OUTSIDE_USERS
from cocolab.mlgo.policy import Policy

BOLDNESS = 1.5  # the higher, the sooner is a decision flipped that the policy is sure of
MOST_CALLS_AT_ONCE = 16

# LLVM does not name a callee until it has the answer. These tell it from the others well enough.
_CALLEE_MARKS = (
    "callee_basic_block_count",
    "unsimplified_common_instructions",
    "simplified_instructions",
    "call_penalty",
    "callsite_cost",
)


class Flip(NamedTuple):
    question: Question
    old: int
    new: int
    key: Hashable


class Move(NamedTuple):
    flips: tuple[Flip, ...]  # in the order of their questions
    reach: frozenset[str]  # the functions whose cost it may change
    promise: float  # a logit

    @property
    def name(self) -> Hashable:
        """The same for the move that undoes it."""
        return frozenset((flip.key, frozenset([flip.old, flip.new])) for flip in self.flips)


def keys(problem: str) -> Callable[[Question], Hashable]:
    """Names for the questions of one episode, asked in order, which hold in a similar episode."""
    seen: Counter[Hashable] = Counter()

    def key_of(question: Question) -> Hashable:
        features = question.features
        marks = [int(features[m]) for m in _CALLEE_MARKS] if problem == INLINING else [question.raw]
        seen[kind := (question.function, *marks)] += 1
        return kind, seen[kind]

    return key_of


def moves_in(episode: Episode, policy: Policy, rng: np.random.Generator) -> list[Move]:
    copied, key_of = copies(episode), keys(episode.problem)
    places = list(map(place_of, episode.questions))
    reaches = {place: reachable([place], copied) for place in set(places)}
    by_callee = defaultdict(list)
    for question, old, place, callee in zip(
        episode.questions, episode.choices, places, episode.callees or places, strict=True
    ):
        key, scores = key_of(question), policy.scores(question) / BOLDNESS
        if others := [slot for slot in question.legal if slot != old]:
            new = others[(scores[others] + rng.gumbel(size=len(others))).argmax()]
            reach = reaches[place] | {callee}
            promise = -abs(scores[new] - scores[old]) - np.log(len(reach))
            by_callee[callee, new].append(Move((Flip(question, old, new, key),), reach, promise))

    moves = []
    for (callee, new), singles in by_callee.items():
        if episode.problem != INLINING or not _could_all_go(singles):
            moves += singles
            continue
        # A callee's own body goes with its last call. So a single flip cannot win that, and
        # where it has been won, a single flip only loses it.
        flips, spans, promises = zip(*singles, strict=True)
        moves.append(Move(sum(flips, ()), frozenset().union(*spans), promises[0]))
        if new or callee in episode.costs:
            moves += singles
    return moves


def _could_all_go(calls: list[Move]) -> bool:
    users = calls[0].flips[0].question.features["callee_users"]
    return 1 < len(calls) <= MOST_CALLS_AT_ONCE and users < OUTSIDE_USERS
