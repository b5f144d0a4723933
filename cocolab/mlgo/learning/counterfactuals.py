"""Experiments: compile a module again with some decisions flipped, and see what each one cost.

The moves are picked to be out of each other's reach, so each is alone on its island.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from cocolab.mlgo.corpus import Unit
from cocolab.mlgo.episodes import Episode, play
from cocolab.mlgo.learning.alternatives import Move, keys, moves_in
from cocolab.mlgo.learning.credit import islands, place_of
from cocolab.mlgo.llvm.channel import Question
from cocolab.mlgo.policy import Policy

Overrides = dict[Hashable, int]  # answers to give in the policy's stead, by their questions' keys


class Finding(NamedTuple):
    moves: list[Move]  # more than one only where they turned out to meet
    functions: frozenset[str]
    growth: float


class Counterfactuals:
    """Experiments on one `episode`, which at first is the policy's own."""

    def __init__(
        self, unit: Unit, policy: Policy, rng: np.random.Generator, timeout: float
    ) -> None:
        self._unit, self._policy, self._rng, self._timeout = unit, policy, rng, timeout
        self._tried: set[Hashable] = set()
        self.compilations = 0
        self._cheapest: tuple[Episode, Overrides] | None = None
        self._play({})
        self._go_on_from_cheapest()

    @property
    def is_exhausted(self) -> bool:
        return all(move.name in self._tried for move in self._moves)

    def experiment(self) -> list[Finding]:
        """One more compilation, with as many untried moves as fit."""
        if not (moves := self._pick()):
            return []
        found = islands(self.episode, self._play(self._overridden(moves)))
        island_of = {function: island for island in found for function in island.functions}
        findings = {island: Finding([], *island) for island in found}
        for move in moves:
            places = {place_of(flip.question) for flip in move.flips}
            felt = [findings[island] for island in {island_of.get(p) for p in places} if island]
            if felt:
                whole = _merged(move, felt)
                findings |= {island_of[function]: whole for function in whole.functions}
        return [each for each in {f.functions: f for f in findings.values()}.values() if each.moves]

    def adopt(self, findings: Iterable[Finding]) -> None:
        """Make all the gains at once, and go on from the cheapest episode so far.

        Of two that touch one function, the lesser has to prove itself again.
        """
        winners, taken = list[Move](), set[str]()
        for moves, functions, growth in sorted(findings, key=lambda finding: finding.growth):
            if growth < 0 and taken.isdisjoint(functions):
                taken |= functions
                winners += moves
            elif growth < 0:
                self._tried -= {move.name for move in moves}
        try:
            if winners:
                self._play(self._overridden(winners))
        finally:
            self._go_on_from_cheapest()

    def _go_on_from_cheapest(self) -> None:
        assert self._cheapest is not None
        self.episode, self._overrides = self._cheapest
        self._moves = moves_in(self.episode, self._policy, self._rng)

    def _pick(self) -> list[Move]:
        luck = self._rng.gumbel(size=len(self._moves))
        moves, taken = [], set[str]()
        for number in np.argsort([-move.promise for move in self._moves] - luck):
            move = self._moves[number]
            if taken.isdisjoint(move.reach) and move.name not in self._tried:
                self._tried.add(move.name)
                taken |= move.reach
                moves.append(move)
        return moves

    def _overridden(self, moves: list[Move]) -> Overrides:
        return self._overrides | {flip.key: flip.new for move in moves for flip in move.flips}

    def _play(self, overrides: Overrides) -> Episode:
        key_of = keys(self._policy.problem)

        def advise(question: Question) -> int:
            choice = overrides.get(key_of(question))
            return self._policy(question) if choice is None else choice

        self.compilations += 1
        episode = play(self._policy.problem, self._unit, advise, timeout=self._timeout)
        if self._cheapest is None or episode.cost < self._cheapest[0].cost:
            self._cheapest = episode, overrides
        return episode


def _merged(move: Move, findings: list[Finding]) -> Finding:
    """A move of several flips may be felt on several islands."""
    distinct = sorted({each.functions: each for each in findings}.values(), key=lambda f: min(f[1]))
    moves, functions, growths = zip(*distinct, strict=True)
    return Finding(sum(moves, [move]), frozenset().union(*functions), sum(growths))
